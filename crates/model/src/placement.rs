//! Which backend a sandbox is on, and how that backend was chosen.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{SandboxId, SnapshotId};

/// Caps the route, because a start can alternate between full backends until it times out.
const MAX_STEPS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Placement {
    pub backend: String,
    /// Identifies the data folder that holds the machine, on backends that keep machines in a data
    /// folder. Only gateways that use that folder can reach the machine.
    pub node: Option<String>,
    /// The machine's id, if it differs from the sandbox's because it came from a pool or a retry.
    pub machine: Option<SandboxId>,
    /// Whatever the backend needs to find the machine again.
    pub handle: Option<String>,
    /// The machine has run on since any state that the backend saved up to this time, so it must
    /// not be resumed from such a state. The time is by the backend's clock, and only ever rises.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stale_until: Option<Timestamp>,
    /// The snapshot that the machine is made from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SnapshotId>,
    /// The image at the bottom of its files, after aliases, if the sandbox's `image` is another name.
    /// A backend's settings for an image also apply to what is made from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_image: Option<String>,
    /// Features that this machine lacks, for the sandbox's status.
    pub limitations: Vec<String>,
    /// The pool's fingerprint, if this sandbox is only a placeholder for a warm machine in a pool.
    pub pool: Option<String>,
    /// While the sandbox is queued, the backends that it could start on.
    pub waits_for: Vec<String>,
    /// How the backend was chosen. For display only.
    pub route: Vec<Step>,
}

/// The outcome for one backend that was considered for a start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = RouteStep)]
pub struct Step {
    pub backend: String,
    pub verdict: Verdict,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The routing configuration excludes the backend for this start.
    Excluded,
    /// The backend can never provide what was asked for.
    Unable,
    /// The backend would have to build the image first.
    MustBuild,
    /// The backend is avoided for now because it has been failing.
    Resting,
    /// A cap is reached.
    Full,
    /// The backend was asked to create a machine.
    Chosen,
    /// A machine was taken from one of the backend's pools.
    Pooled,
    /// The backend had no capacity or returned an error, so the start moved on.
    Failed,
}

impl Placement {
    pub(crate) fn raise_stale_until(&mut self, time: Option<Timestamp>) {
        self.stale_until = self.stale_until.max(time);
    }

    /// Adds a step to the route. A route that is too long keeps its first and its latest steps.
    pub fn note(&mut self, backend: &str, verdict: Verdict, detail: impl ToString) {
        let step = Step { backend: backend.to_owned(), verdict, detail: detail.to_string() };
        if matches!(verdict, Verdict::Full | Verdict::Resting) && self.route.contains(&step) {
            return;
        }
        if self.route.len() == MAX_STEPS {
            self.route.remove(MAX_STEPS / 2);
        }
        self.route.push(step);
    }
}
