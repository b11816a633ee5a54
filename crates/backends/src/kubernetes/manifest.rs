//! Builds Kubernetes objects from JSON.

use serde::de::DeserializeOwned;

/// Builds an object from its manifest, which is much easier to read than nested `Option`s.
pub(super) fn manifest<T: DeserializeOwned>(json: serde_json::Value) -> T {
    serde_json::from_value(json).expect("the manifest has the shape of its type")
}
