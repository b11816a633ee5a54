//! Logins for image registries. None of these types can be serialised, and none prints a password.

use std::{fmt, path::PathBuf, sync::Arc};

use serde::Deserialize;

use crate::{StorageRegistry, glob, scheduling::in_full};

/// The name under which [`canonical_registry`] returns Docker Hub.
pub const DOCKER_HUB: &str = "docker.io";

/// A registry login. It cannot be serialised, and prints no password.
#[derive(Clone, PartialEq, Eq, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// The login with which an image is pulled or pushed. It also decides who may use cached copies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RegistryLogin {
    /// From the request. Cached copies are for the caller's API key alone.
    Caller(Credentials),
    /// From the configuration. Cached copies are for all API keys that may use this login.
    Operator(Arc<OperatorLogin>),
    /// For a snapshot in the `[storage]` registry, which may need no login at all. Cached copies are for
    /// the caller's API key alone.
    Storage(Arc<StorageRegistry>),
}

impl RegistryLogin {
    /// The login from the configuration that is sent to the registry, if there is one.
    pub fn configured(&self) -> Option<&OperatorLogin> {
        match self {
            Self::Caller(_) => None,
            Self::Operator(login) => Some(login),
            Self::Storage(storage) => storage.login.as_deref(),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct OperatorLogin {
    /// In the form that [`canonical_registry`] returns.
    pub registry: String,
    pub source: CredentialSource,
    /// Patterns for the names of the API keys that may use this login. Admin keys always may.
    pub keys: Vec<String>,
    /// Hosts other than the registry that may receive this login in exchange for a token.
    pub token_hosts: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CredentialSource {
    Fixed(Credentials),
    Helper(CredentialHelper),
}

/// One of Docker's `docker-credential-*` programs, and the server name to ask it for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CredentialHelper {
    pub program: PathBuf,
    pub server: String,
}

impl OperatorLogin {
    /// Names this login in caches. It contains no secret, and survives a change of the password.
    pub fn id(&self) -> String {
        match &self.source {
            CredentialSource::Fixed(it) => format!("{} user {}", self.registry, it.username),
            CredentialSource::Helper(it) => {
                let name = it.program.file_name().unwrap_or_default();
                format!("{} helper {}", self.registry, name.display())
            }
        }
    }

    /// Whether the image `reference` is in this login's registry.
    pub fn covers(&self, reference: &str) -> bool {
        // Container runtimes take a first part with capitals for a host, even if it has no dot.
        let full = match reference.split_once('/') {
            Some((first, _)) if first.contains(char::is_uppercase) => reference.to_owned(),
            _ => in_full(reference),
        };
        full.split_once('/').is_some_and(|(host, _)| canonical_registry(host) == self.registry)
    }

    pub fn allows(&self, key: &str) -> bool {
        self.keys.iter().any(|pattern| glob(pattern, key))
    }
}

/// Puts `host` or `host:port` in lower case, and gives all of Docker Hub's names one spelling.
pub fn canonical_registry(host: &str) -> String {
    let host = host.to_ascii_lowercase();
    match host.as_str() {
        "index.docker.io" | "registry-1.docker.io" | "registry.hub.docker.com" => DOCKER_HUB.into(),
        _ => host,
    }
}
