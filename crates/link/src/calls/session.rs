//! Shell sessions.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CallId, Env, Outcome, call};

#[derive(Clone, Default, Hash, Serialize, Deserialize)]
pub struct SessionOptions {
    /// Whether to leave out the image's variables, except for a usable `HOME`, `USER` and `PATH`.
    pub without_image_env: bool,
    pub env: Env,
    /// Files to source, in order, after `.bashrc`.
    pub startup_source: Vec<String>,
    pub user: Option<String>,
    /// True if the client never closes the session. At 64 such sessions, opening another closes the
    /// least recently used idle session among them.
    pub disposable: bool,
}

/// Opens a session. An existing session of that name is kept, unless it was opened implicitly by
/// [`RunInSession::open_with`].
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenSession {
    pub name: String,
    pub options: SessionOptions,
}
call!(OpenSession, "/sessions/open" => ());

/// Queues a command in a session. The command keeps running if the link drops.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunInSession {
    pub once: CallId,
    pub name: String,
    /// If the session does not exist, it is opened with these options. With `None`, the call is
    /// refused instead.
    pub open_with: Option<SessionOptions>,
    pub command: String,
    /// Whether to merge stderr into stdout, in the order written.
    pub merge_output: bool,
    pub timeout: Option<Duration>,
    pub output_cap: usize,
}
call!(RunInSession, "/sessions/run" => Outcome, at most |call| Outcome::size_limit(call.output_cap));

/// Ends a session's shell. A missing session is not an error.
#[derive(Clone, Serialize, Deserialize)]
pub struct CloseSession {
    pub name: String,
}
call!(CloseSession, "/sessions/close" => ());

/// Waits for a job that a session's shell started. Replies once no process has this id, or after
/// `patience`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AwaitJob {
    pub pid: i32,
    pub patience: Duration,
}
call!(AwaitJob, "/sessions/await-job" => ());
