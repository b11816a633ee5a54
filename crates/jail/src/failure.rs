//! Errors that keep their `errno` when context is added, and when they pass from the helper to the gateway.

use std::{error::Error, fmt, io, iter};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// An error message, with the `errno` of the system call that caused the error, if any.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    pub errno: Option<i32>,
}

impl Failure {
    /// Keeps only the error's own message, for an error whose message already includes its causes.
    pub fn of(error: io::Error) -> Self {
        Self { message: error.to_string(), errno: errno_of(&error) }
    }

    /// The line that the helper writes to standard error.
    pub fn to_line(&self) -> String {
        format!("{}\n", serde_json::json!(self))
    }

    /// Reads the helper's standard error. Returns `None` if the helper wrote nothing.
    ///
    /// Each of the helper's processes may write a line. Other text, such as a panic's, is kept as it is.
    pub fn from_stderr(stderr: &str) -> Option<Self> {
        let failures = stderr.trim().lines().map(|line| {
            serde_json::from_str(line)
                .unwrap_or_else(|_| Self { message: line.into(), errno: None })
        });
        failures.reduce(|earlier, later| Self {
            message: format!("{}\n{}", earlier.message, later.message),
            errno: earlier.errno.or(later.errno),
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for Failure {}

/// Puts `context` before the error's message, and keeps the error's kind and `errno`.
pub fn with_context(context: impl fmt::Display, error: io::Error) -> io::Error {
    let failure = Failure { message: format!("{context}: {error}"), errno: errno_of(&error) };
    io::Error::new(error.kind(), failure)
}

/// Finds the `errno` in an error or in one of its causes.
pub fn errno_of(error: &(dyn Error + 'static)) -> Option<i32> {
    iter::successors(Some(error), |&error| error.source()).find_map(|error| {
        if let Some(error) = error.downcast_ref::<io::Error>() {
            // `source` skips the error that an `io::Error` wraps.
            error.raw_os_error().or_else(|| errno_of(error.get_ref()?))
        } else if let Some(errno) = error.downcast_ref::<Errno>() {
            Some(errno.raw_os_error())
        } else {
            error.downcast_ref::<Failure>()?.errno
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_errno_survives_context_but_is_never_read_from_text() {
        let wrapped = with_context("a", with_context("b", Errno::NOSPC.into()));
        for error in [anyhow::Error::from(wrapped), Errno::NOSPC.into()] {
            assert_eq!(errno_of(&*error.context("c")), Some(libc::ENOSPC));
        }
        assert_eq!(errno_of(&io::Error::other(Errno::NOSPC.to_string())), None);
    }

    #[test]
    fn standard_error_may_hold_failures_and_other_text() {
        let failure = Failure { message: "two\nlines".into(), errno: Some(libc::EMFILE) };
        let read = Failure::from_stderr(&format!("{}a panic\n", failure.to_line()));
        assert_eq!(read, Some(Failure { message: "two\nlines\na panic".into(), ..failure }));
        assert_eq!(Failure::from_stderr("\n"), None);
    }
}
