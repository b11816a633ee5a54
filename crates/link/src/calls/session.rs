//! Shell sessions.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Env, Once, Outcome, call};

#[derive(Clone, Default, Hash, Serialize, Deserialize)]
pub struct SessionOptions {
    /// Leaves out the image's variables, all but a usable `HOME`, `USER` and `PATH`.
    pub without_image_env: bool,
    pub env: Env,
    /// Files to source, in order, after `.bashrc`.
    pub startup_source: Vec<String>,
    pub user: Option<String>,
    /// Its client never closes it, so past 64 of these the idle one used least recently is closed.
    pub disposable: bool,
}

/// Opens a session. One of that name is left as it is, unless a command opened it by the way.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenSession {
    pub name: String,
    pub options: SessionOptions,
}
call!(OpenSession, "/sessions/open" => ());

/// Queues a command in a session. It goes on if the link drops.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunInSession {
    pub once: Once,
    pub name: String,
    /// Opens a missing session with these options, where it would be refused.
    pub open_with: Option<SessionOptions>,
    pub command: String,
    /// Sends stderr into stdout, in the order written.
    pub merge_output: bool,
    pub timeout: Option<Duration>,
    pub output_cap: usize,
}
call!(RunInSession, "/sessions/run" => Outcome, at most |call| Outcome::size_limit(call.output_cap));

/// Ends a session's shell. A missing session is no error.
#[derive(Clone, Serialize, Deserialize)]
pub struct CloseSession {
    pub name: String,
}
call!(CloseSession, "/sessions/close" => ());

/// Answers once no process has this number, or after `patience`. It is for a job that a shell started.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AwaitJob {
    pub pid: i32,
    pub patience: Duration,
}
call!(AwaitJob, "/sessions/await-job" => ());
