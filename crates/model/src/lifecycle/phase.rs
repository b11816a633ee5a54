//! Where a sandbox is in its life.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredPhase", into = "StoredPhase")]
pub enum Phase {
    /// Waits for room under a cap. It is not billed.
    Queued(Start),
    /// A replica is starting its machine. It is billed.
    Starting(Start),
    Running,
    Paused,
    Ended(EndReason),
}

/// The kind of a start, which decides where the sandbox goes if the start fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// Makes a new machine.
    Create,
    /// Continues a paused sandbox.
    Resume,
    /// Boots a stopped sandbox that kept its files.
    Restart,
}

impl Phase {
    pub fn state(self) -> State {
        match self {
            Self::Queued(_) => State::Queued,
            Self::Starting(_) => State::Starting,
            Self::Running => State::Running,
            Self::Paused => State::Paused,
            Self::Ended(reason) => reason.state(),
        }
    }

    /// The start that is queued or in progress.
    pub fn start(self) -> Option<Start> {
        if let Self::Queued(start) | Self::Starting(start) = self { Some(start) } else { None }
    }

    pub fn end_reason(self) -> Option<EndReason> {
        if let Self::Ended(reason) = self { Some(reason) } else { None }
    }
}

/// The fields of a stored record that make up its [`Phase`].
#[derive(Serialize, Deserialize)]
struct StoredPhase {
    state: State,
    start: Option<Start>,
    end_reason: Option<EndReason>,
}

impl From<Phase> for StoredPhase {
    fn from(phase: Phase) -> Self {
        Self { state: phase.state(), start: phase.start(), end_reason: phase.end_reason() }
    }
}

impl From<StoredPhase> for Phase {
    fn from(StoredPhase { state, start, end_reason }: StoredPhase) -> Self {
        let start = start.unwrap_or(Start::Create);
        match state {
            State::Queued => Self::Queued(start),
            State::Starting => Self::Starting(start),
            State::Running => Self::Running,
            State::Paused => Self::Paused,
            State::Stopped | State::Failed => {
                Self::Ended(end_reason.unwrap_or(EndReason::Requested))
            }
        }
    }
}

// The name of a `Phase` in replies and filters. A doc comment would go into the OpenAPI document.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    Display,
    EnumString,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Queued,
    Starting,
    Running,
    Paused,
    Stopped,
    Failed,
}

impl State {
    /// Whether a start is queued or in progress.
    pub fn is_pending(self) -> bool {
        matches!(self, Self::Queued | Self::Starting)
    }

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Stopped | Self::Failed)
    }
}

/// Why a sandbox ended.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    Display,
    EnumString,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EndReason {
    Requested,
    Idle,
    Lifetime,
    Budget,
    OutOfMemory,
    Evicted,
    BackendLost,
    StartFailed,
}

impl EndReason {
    /// Whether a sandbox that asked to keep its files for a restart does so after this ending.
    pub(crate) fn allows_restart(self) -> bool {
        matches!(self, Self::Requested | Self::Idle | Self::Budget)
    }

    /// Endings that somebody asked for or configured are `stopped`; the others are faults.
    pub fn state(self) -> State {
        match self {
            Self::Requested | Self::Idle | Self::Lifetime | Self::Budget => State::Stopped,
            Self::OutOfMemory | Self::Evicted | Self::BackendLost | Self::StartFailed => {
                State::Failed
            }
        }
    }
}
