//! The names and labels that distinguish this backend's objects from all others in the namespace.

use std::collections::BTreeMap;

use kube::{ResourceExt, api::ObjectMeta};
use sandgate_model::SandboxId;
use sha2::{Digest, Sha256};

use crate::Context;

pub(super) const SANDBOX_LABEL: &str = "sandgate/sandbox";

type Labels = BTreeMap<String, String>;

#[derive(Clone)]
pub(super) struct Identity {
    labels: Labels,
}

impl Identity {
    pub(super) fn new(context: &Context) -> Self {
        let labels = [
            ("app.kubernetes.io/managed-by", "sandgate".to_owned()),
            ("sandgate/deployment", context.deployment.to_string()),
            ("sandgate/backend", context.name.clone()),
        ];
        Self { labels: labels.map(|(key, value)| (key.to_owned(), value)).into() }
    }

    /// Selects this backend's objects that have the label `key`.
    pub(super) fn selector(&self, key: &str) -> String {
        self.labels.iter().fold(key.to_owned(), |all, (key, value)| format!("{all},{key}={value}"))
    }

    pub(super) fn labels(&self, key: &str, value: &str) -> Labels {
        self.labels.clone().into_iter().chain([(key.to_owned(), value.to_owned())]).collect()
    }

    /// The name of a sandbox's objects. It begins like the id, so that people can recognise it. The
    /// digest separates ids that differ only in characters that a name cannot contain, and equal
    /// ids from different deployments.
    pub(super) fn name(&self, id: &SandboxId) -> String {
        let readable: String = id.as_str().matches(char::is_alphanumeric).take(12).collect();
        format!("sg-{}-{}", readable.to_lowercase(), digest(&self.selector(id.as_str())))
    }

    pub(super) fn metadata(&self, id: &SandboxId) -> ObjectMeta {
        let labels = self.labels(SANDBOX_LABEL, id.as_str());
        ObjectMeta { name: Some(self.name(id)), labels: Some(labels), ..Default::default() }
    }

    pub(super) fn owns(&self, object: &impl ResourceExt) -> bool {
        self.labels.iter().all(|(key, value)| object.labels().get(key) == Some(value))
    }
}

pub(super) fn sandbox_of(object: &impl ResourceExt) -> Option<SandboxId> {
    object.labels().get(SANDBOX_LABEL)?.parse().ok()
}

/// A short hash of `text` that is valid in a name or a label.
pub(super) fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..10])
}
