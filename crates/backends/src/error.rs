//! Backend errors, classified by what the caller should do next.

use std::fmt::Display;

pub(crate) type Result<T, E = BackendError> = std::result::Result<T, E>;

/// The message is shown to the sandbox's owner, so it must name the cause and contain no secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct BackendError {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The same request will fail again.
    Permanent,
    /// The request had no effect, and may work later.
    Retryable,
    /// The backend has no capacity at the moment.
    NoCapacity,
    /// The outcome is unknown, usually because no answer came. The caller must not delete anything
    /// or report it as ready because of this error.
    Undetermined,
}

impl BackendError {
    pub(crate) fn host_is_local() -> Self {
        Self::permanent("the image `host` exists on the local backend only")
    }

    pub fn permanent(cause: impl Display) -> Self {
        Self::new(ErrorKind::Permanent, cause)
    }

    pub fn retryable(cause: impl Display) -> Self {
        Self::new(ErrorKind::Retryable, cause)
    }

    pub fn no_capacity(cause: impl Display) -> Self {
        Self::new(ErrorKind::NoCapacity, cause)
    }

    pub fn undetermined(cause: impl Display) -> Self {
        Self::new(ErrorKind::Undetermined, cause)
    }

    pub(crate) fn unsupported(operation: &str) -> Self {
        Self::permanent(format_args!("this backend cannot {operation}"))
    }

    fn new(kind: ErrorKind, cause: impl Display) -> Self {
        Self { kind, message: cause.to_string() }
    }
}
