//! Why a pod did not start.

use crate::BackendError;

/// The exit code of a shell that cannot find a command.
pub(super) const COMMAND_NOT_FOUND: i32 = 127;

pub(super) enum StartFailure {
    /// The image lacks the shell or the tools that are needed to stream the sandbox agent in.
    NoShell(String),
    Other(BackendError),
}

impl From<BackendError> for StartFailure {
    fn from(error: BackendError) -> Self {
        Self::Other(error)
    }
}

impl From<StartFailure> for BackendError {
    fn from(failure: StartFailure) -> Self {
        match failure {
            StartFailure::Other(error) => error,
            StartFailure::NoShell(description) => Self::permanent(format_args!(
                "the image has no shell at /bin/sh, or lacks the basic tools, so this backend needs \
                 `agent_image` to run it: {description}"
            )),
        }
    }
}
