//! `queued > starting > running <> paused > stopped`, or `failed`.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};
use utoipa::ToSchema;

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
    /// On its way to running.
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
