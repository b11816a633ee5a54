//! The metadata by which a backend finds its own sandboxes among all those of an E2B account.

use sandgate_model::SandboxId;

use super::api::SandboxInfo;
use crate::Context;

const BACKEND_LABEL: &str = "sandgate-backend";
const MACHINE_LABEL: &str = "sandgate-machine";

#[derive(Clone)]
pub(super) struct Labels {
    /// Identifies the deployment and the backend.
    pub backend: String,
}

impl Labels {
    pub(super) fn new(context: &Context) -> Self {
        Self { backend: format!("{}.{}", context.deployment, context.name) }
    }

    pub(super) fn of_backend(&self) -> [(&str, &str); 1] {
        [(BACKEND_LABEL, &self.backend)]
    }

    pub(super) fn of_sandbox<'a>(&'a self, sandbox: &'a SandboxId) -> [(&'a str, &'a str); 2] {
        [(BACKEND_LABEL, &self.backend), (MACHINE_LABEL, sandbox.as_str())]
    }
}

/// Reads the gateway's id for a sandbox from its metadata on E2B.
pub(super) fn sandbox_id(info: &SandboxInfo) -> Option<SandboxId> {
    info.metadata.as_ref()?.get(MACHINE_LABEL)?.parse().ok()
}
