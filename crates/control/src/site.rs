//! The backends as the operator configured them.

use std::sync::Arc;

use parking_lot::Mutex;
use sandgate_backends::{Backend, Capabilities, Machine};
use sandgate_model::{Price, Sandbox};

use crate::{Control, Error, Result, condition::Condition};

/// A backend under its operator's name, with its prices.
pub struct Site {
    pub name: String,
    pub kind: &'static str,
    pub price: Price,
    pub capabilities: Capabilities,
    /// Somebody sends a bill for it, so no start goes there unless the configuration or its caller says so.
    pub paid: bool,
    pub max_sandboxes: Option<u32>,
    /// A digest of the backend's own settings.
    pub(crate) settings: [u8; 16],
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) condition: Mutex<Condition>,
}

impl Site {
    /// Without a cap, and not `paid`. When `settings` change, its pools are filled anew.
    pub fn new(
        name: String,
        kind: &'static str,
        price: Price,
        settings: &impl serde::Serialize,
        backend: Box<dyn Backend>,
    ) -> Self {
        Self {
            name,
            kind,
            price,
            capabilities: backend.capabilities(),
            paid: false,
            max_sandboxes: None,
            settings: crate::request::digest(settings),
            backend,
            condition: Mutex::default(),
        }
    }

    /// Tries its credentials and rights.
    pub async fn check(&self) -> Result<()> {
        Ok(self.backend.check().await?)
    }

    pub(crate) fn unsupported(&self, operation: &'static str) -> Error {
        Error::Unsupported { backend: self.name.clone(), operation }
    }
}

pub(crate) fn machine_of(sandbox: &Sandbox) -> Machine {
    Machine { sandbox: sandbox.machine_id().clone(), handle: sandbox.placement.handle.clone() }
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
}
