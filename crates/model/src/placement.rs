//! Where a sandbox is, and how it came to be there.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::SandboxId;

/// A start can go back and forth between full backends for as long as its timeout.
const MAX_STEPS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Placement {
    pub backend: String,
    /// The data folder that holds the machine, if its backend is bound to one. Only gateways on that
    /// folder can reach the machine.
    pub node: Option<String>,
    /// The machine's id if it differs from the sandbox's, as it does after a pool or a second try.
    pub machine: Option<SandboxId>,
    /// Whatever the backend needs to find the machine again.
    pub handle: Option<String>,
    /// Features that this machine lacks, for the sandbox's status.
    pub limitations: Vec<String>,
    /// Set if the sandbox only keeps a machine warm for the pool with this fingerprint.
    pub pool: Option<String>,
    /// While it is queued: the backends that it would take.
    pub waits_for: Vec<String>,
    /// How the backend was chosen. It is for people to read, and decides nothing.
    pub route: Vec<Step>,
}

/// What became of one backend in the search for a place.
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
    /// The configuration does not send this start there.
    Excluded,
    /// It can never provide what was asked for.
    Unable,
    /// It would have to build the image first.
    MustBuild,
    /// It has been failing.
    Resting,
    /// A cap is reached.
    Full,
    /// A machine was asked of it.
    Chosen,
    /// A machine was taken from one of its pools.
    Pooled,
    /// It had no room, or a fault, so the start moved on.
    Failed,
}

impl Placement {
    /// Adds a step. Of a long route, the first and the latest steps are kept.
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
