//! A saved set of files: a copy of a sandbox, a step of a build, or a built image.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Keeps, Sandbox, SandboxId, SnapshotId, Spec};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub owner: Option<String>,
    /// The sandbox that was copied, with its image and spec. An image that was built from a Dockerfile
    /// has no sandbox.
    pub sandbox: Option<SandboxId>,
    pub image: String,
    /// See [`crate::Placement::base_image`].
    pub base_image: Option<String>,
    pub spec: Spec,
    /// Where it was made.
    pub backend: String,
    pub node: Option<String>,
    /// The backend's name for the snapshot, or `id` until the backend has answered.
    pub handle: String,
    pub keeps: Keeps,
    pub created_at: Timestamp,
    /// In bytes, with the image beneath it, if the backend can tell.
    pub size: Option<u64>,
    /// Whether it would work as an image on another backend.
    #[serde(default)]
    pub is_portable: bool,
    pub stored: Option<StoredImage>,
    /// The sandbox's variables, encrypted. A stored image lacks the file in which a sandbox keeps them.
    pub sealed_variables: Option<String>,
}

/// A snapshot's image in the `[storage]` registry. It is recorded before the push begins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredImage {
    pub reference: String,
    pub is_pushed: bool,
    /// The backend that made the snapshot keeps no copy of its own.
    pub is_only_copy: bool,
}

impl Snapshot {
    /// A snapshot that the backend has yet to take.
    pub fn of(sandbox: &Sandbox, id: SnapshotId, keeps: Keeps, created_at: Timestamp) -> Self {
        let Sandbox { id: sandbox, owner, image, spec, placement, .. } = sandbox.clone();
        Self {
            handle: id.to_string(),
            id,
            owner,
            sandbox: Some(sandbox),
            image,
            base_image: placement.base_image,
            spec,
            backend: placement.backend,
            node: placement.node,
            keeps,
            created_at,
            size: None,
            is_portable: false,
            stored: None,
            sealed_variables: None,
        }
    }

    pub fn is_pushed(&self) -> bool {
        self.stored.as_ref().is_some_and(|it| it.is_pushed)
    }

    pub fn is_only_stored(&self) -> bool {
        self.stored.as_ref().is_some_and(|it| it.is_only_copy)
    }
}
