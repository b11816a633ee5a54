//! What a caller asks of a sandbox's machine.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{ByteSize, OperatorLogin, RegistryLogin, StorageRegistry};

/// The stored part of a start request. It must contain nothing secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub resources: Resources,
    /// False cuts the sandbox off from every network.
    pub network: bool,
    /// The sandbox must have a kernel of its own, as under Kata.
    pub own_kernel: bool,
    pub idle_timeout: Duration,
    /// Counts running time only.
    pub max_lifetime: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// The CPU that is billed. It is also the limit, unless `burst_millicpus` is set.
    pub millicpus: u32,
    pub burst_millicpus: Option<u32>,
    pub memory: ByteSize,
    /// An upper limit only. Disk is never reserved, and never causes a start to be refused.
    pub disk: Option<ByteSize>,
    pub gpus: u32,
    pub gpu_model: Option<String>,
}

impl Resources {
    pub fn cpus(&self) -> f64 {
        f64::from(self.millicpus) / 1000.0
    }

    /// The limit on CPUs, rounded up.
    pub fn whole_cpus(&self) -> u32 {
        self.burst_millicpus.unwrap_or(self.millicpus).div_ceil(1000)
    }
}

/// An image reference, with its pull policy and registry login.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    pub reference: String,
    pub pull: PullPolicy,
    pub credentials: Option<RegistryLogin>,
    /// True if the operator or an admin chose the registry, which may then be on a private network.
    pub vouched: bool,
}

impl Image {
    /// Whether this is the local backend's built-in image, which exposes the host's own programs.
    pub fn is_host(&self) -> bool {
        matches!(self.reference.trim(), "host" | "host:latest")
    }

    /// An image in the `[storage]` registry.
    pub fn stored(reference: String, storage: Arc<StorageRegistry>) -> Self {
        let credentials = Some(RegistryLogin::Storage(storage));
        Self { reference, pull: PullPolicy::Missing, credentials, vouched: true }
    }

    pub fn storage(&self) -> Option<&Arc<StorageRegistry>> {
        match &self.credentials {
            Some(RegistryLogin::Storage(storage)) => Some(storage),
            _ => None,
        }
    }

    pub fn operator_login(&self) -> Option<&OperatorLogin> {
        match &self.credentials {
            Some(RegistryLogin::Operator(login)) => Some(login),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PullPolicy {
    #[default]
    Missing,
    Always,
    Never,
}

/// What survives a pause or goes into a snapshot. Each level includes the levels before it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Keeps {
    /// The files on the workspace volume.
    Workspace,
    /// Every file.
    Files,
    /// Every file, and the running processes and sessions.
    Processes,
}
