//! The backends as the operator configured them, and the choice between them.

use std::sync::Arc;

use sandgate_backends::{Backend, Capabilities, Launch, Machine};
use sandgate_model::{Price, Resources, Sandbox};

use crate::{Control, Error, Result};

/// A backend under its operator's name, with its prices.
pub struct Site {
    pub name: String,
    pub kind: &'static str,
    pub price: Price,
    pub capabilities: Capabilities,
    pub(crate) backend: Box<dyn Backend>,
}

impl Site {
    pub fn new(name: String, kind: &'static str, price: Price, backend: Box<dyn Backend>) -> Self {
        Self { name, kind, price, capabilities: backend.capabilities(), backend }
    }

    pub(crate) fn unsupported(&self, operation: &'static str) -> Error {
        Error::Unsupported { backend: self.name.clone(), operation }
    }
}

pub(crate) fn machine_of(sandbox: &Sandbox) -> Machine {
    Machine { sandbox: sandbox.id.clone(), handle: sandbox.placement.handle.clone() }
}

impl Control {
    pub fn sites(&self) -> &[Arc<Site>] {
        &self.sites
    }

    pub fn site(&self, name: &str) -> Result<&Arc<Site>> {
        self.sites.iter().find(|site| site.name == name).ok_or_else(|| {
            let names = Vec::from_iter(self.sites.iter().map(|site| site.name.as_str())).join(", ");
            Error::invalid("backend", format_args!("`{name}` is not one of: {names}"))
        })
    }

    /// The backend that holds a sandbox or snapshot, if this gateway can reach it.
    pub(crate) fn holder(&self, backend: &str, node: Option<&str>) -> Result<&Arc<Site>> {
        match node {
            Some(node) if node != self.node => Err(Error::Elsewhere(format!("node `{node}`"))),
            _ => self.site(backend).map_err(|_| Error::Elsewhere(format!("backend `{backend}`"))),
        }
    }

    pub(crate) fn site_of(&self, sandbox: &Sandbox) -> Result<&Arc<Site>> {
        self.holder(&sandbox.placement.backend, sandbox.placement.node.as_deref())
    }

    /// The pinned backend, or else the first that can provide what the launch asks for.
    pub(crate) fn place(
        &self,
        pinned: Option<&str>,
        launch: &Launch,
    ) -> Result<(Arc<Site>, Resources)> {
        let candidates = match pinned {
            Some(name) => std::slice::from_ref(self.site(name)?),
            None => &self.sites,
        };
        let mut refusals = Vec::new();
        for site in candidates {
            match site.backend.allocate(launch) {
                Ok(resources) => return Ok((site.clone(), resources)),
                Err(refusal) => refusals.push(format!("backend `{}`: {refusal}", site.name)),
            }
        }
        Err(Error::Invalid(refusals.join("; ")))
    }
}
