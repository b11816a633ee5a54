//! Several actions in one round trip.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{CallId, Ending, Env, Outcome, Program, call};
use crate::Refusal;

/// Runs actions in order, and stops after the first that is refused or does not exit with 0. The
/// step keeps running if the link drops.
#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    pub once: CallId,
    pub actions: Vec<Action>,
    pub user: Option<String>,
    /// How many bytes to keep of each stream of each command.
    pub output_cap: usize,
}
call!(Step, "/step" => Vec<Result<ActionOutcome, Refusal>>, at most |call| call.budget().saturating_add(4 << 20));

impl Step {
    /// How much output and file content the whole reply may hold.
    pub fn budget(&self) -> usize {
        self.output_cap.saturating_mul(4)
    }
}

#[derive(Clone, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Write { path: String, data: Bytes },
    Execute { program: Program, cwd: Option<String>, env: Env, timeout: Option<Duration> },
    RunInSession { name: String, command: String, timeout: Option<Duration> },
    Read { path: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ActionOutcome {
    Wrote(u64),
    Ran(Outcome),
    Read(Bytes),
}

impl ActionOutcome {
    pub fn succeeded(&self) -> bool {
        !matches!(self, Self::Ran(outcome) if outcome.ending != Ending::Exited(0))
    }
}
