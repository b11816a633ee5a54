//! The registry through which backends share snapshots and built images.

use std::sync::Arc;

use serde::Deserialize;

use crate::{OperatorLogin, canonical_registry};

/// Begins the last part of each repository's name. No caller may name an image that contains it.
const MARKER: &str = "sg-store-";

/// The `[storage]` table.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StorageRegistry {
    registry: Prefix,
    /// Whether to reach it without TLS.
    #[serde(default)]
    pub plain_http: bool,
    /// The operator's login for its host, whichever keys that is for.
    #[serde(skip)]
    pub login: Option<Arc<OperatorLogin>>,
}

/// A host, and optionally a path below which the repositories are made.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
struct Prefix(String);

impl TryFrom<String> for Prefix {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().trim_start_matches("https://").trim_end_matches('/');
        let (host, path) = text.split_once('/').unwrap_or((text, ""));
        let is_host = (host.contains(['.', ':']) || host == "localhost") && !host.ends_with(':');
        let is_path = path
            .chars()
            .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "/._-".contains(c));
        let prefix =
            format!("{}/{path}", canonical_registry(host)).trim_end_matches('/').to_owned();
        (is_host && is_path).then_some(Self(prefix)).ok_or(
            "expected a host and a path in lower case, such as `registry.example.com/sandgate`; \
             for a registry without TLS, add `plain_http = true`",
        )
    }
}

impl StorageRegistry {
    pub fn host(&self) -> &str {
        self.registry.0.split('/').next().unwrap_or_default()
    }

    /// The name of an image in the repository of one owner.
    pub fn reference(&self, owner_hash: &str, tag: &str) -> String {
        format!("{}/{MARKER}{owner_hash}:{tag}", self.registry.0)
    }

    pub fn is_on_same_host(&self, reference: &str) -> bool {
        reference.split_once('/').is_some_and(|(host, _)| canonical_registry(host) == self.host())
    }

    /// Whether `reference` could name a stored image, on any host. A registry can have many names.
    pub fn is_reserved(reference: &str) -> bool {
        reference.to_ascii_lowercase().contains(MARKER)
    }
}
