//! A saved copy of a sandbox.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Keeps, SandboxId, SnapshotId, Spec};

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
    /// The backend's own name for it.
    pub handle: String,
    pub keeps: Keeps,
    pub created_at: Timestamp,
}
