//! The error that the agent replies with when it does not perform a call.

use std::{fmt::Display, io};

use serde::{Deserialize, Serialize};

/// The agent understood the call and did not perform it. The message is suitable for showing to the
/// API caller.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

impl Refusal {
    pub fn new(kind: RefusalKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(RefusalKind::Invalid, message)
    }

    /// Builds a refusal from an I/O error, with the message "cannot `action`: the reason".
    pub fn cannot(action: impl Display, error: impl Into<io::Error>) -> Self {
        use io::ErrorKind::*;
        /// `ELOOP`, which has no stable kind.
        const TOO_MANY_LINKS: i32 = 40;
        let error = error.into();
        let kind = match error.kind() {
            NotFound => RefusalKind::NotFound,
            AlreadyExists => RefusalKind::AlreadyExists,
            PermissionDenied | ReadOnlyFilesystem => RefusalKind::PermissionDenied,
            StorageFull | QuotaExceeded | FileTooLarge => RefusalKind::DiskFull,
            InvalidInput | InvalidFilename | InvalidData | IsADirectory | NotADirectory
            | DirectoryNotEmpty => RefusalKind::Invalid,
            _ if error.raw_os_error() == Some(TOO_MANY_LINKS) => RefusalKind::Invalid,
            _ => RefusalKind::Internal,
        };
        Self::new(kind, format!("cannot {action}: {error}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    /// The file, session, process or listening port does not exist.
    NotFound,
    AlreadyExists,
    /// The call cannot work as given. Examples are a folder in place of a file, an unknown user,
    /// and an image with no shell.
    Invalid,
    PermissionDenied,
    DiskFull,
    /// The call would exceed a documented limit, such as the number of sessions.
    LimitReached,
    /// The workload has used up the sandbox's processes or memory, so a retry will not help.
    Exhausted,
    /// The machine ran out of disk or process ids while the command ran, so its result is withheld.
    MachineShortage,
    /// The command's id was already used for a different command.
    Conflict,
    /// The command may have run, but its result has expired or belongs to an earlier agent.
    OutcomeUnknown,
    /// The agent itself failed.
    Internal,
}
