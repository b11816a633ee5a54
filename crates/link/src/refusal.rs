//! How the agent says no.

use serde::{Deserialize, Serialize};

/// The agent understood the call and did not carry it out. The message is fit for the caller.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    /// No such file, session, process or listening port.
    NotFound,
    AlreadyExists,
    /// The call cannot work as given: a folder where a file is wanted, an unknown user, an image with no shell.
    Invalid,
    PermissionDenied,
    DiskFull,
    /// Past a stated limit, such as the number of sessions.
    LimitReached,
    /// The command's id was already used for a different command.
    Conflict,
    /// The command may have run, but its result has expired or belongs to an earlier agent.
    OutcomeUnknown,
    /// The agent itself failed, for instance because it could not fork.
    Internal,
}
