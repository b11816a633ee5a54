//! A saved copy of a sandbox.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Keeps, Sandbox, SandboxId, SnapshotId, Spec};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub owner: Option<String>,
    /// The sandbox that was copied, with its image and spec.
    pub sandbox: SandboxId,
    pub image: String,
    pub spec: Spec,
    pub backend: String,
    pub node: Option<String>,
    /// The backend's name for the snapshot, or `id` until the backend has answered.
    pub handle: String,
    pub keeps: Keeps,
    pub created_at: Timestamp,
}

impl Snapshot {
    /// A snapshot that the backend has yet to take.
    pub fn of(sandbox: &Sandbox, id: SnapshotId, keeps: Keeps, created_at: Timestamp) -> Self {
        let Sandbox { id: sandbox, owner, image, spec, placement, .. } = sandbox.clone();
        let (handle, backend, node) = (id.to_string(), placement.backend, placement.node);
        Self { id, owner, sandbox, image, spec, backend, node, handle, keeps, created_at }
    }
}
