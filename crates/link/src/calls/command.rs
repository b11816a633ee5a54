//! Commands, and how they end.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Env, call};

/// An idempotency key, which makes a command safe to send again. The agent runs each id once, and
/// answers repeats with the result of that run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CallId {
    pub id: [u8; 16],
    /// True if the API caller chose the id. It may be repeated much later, so the agent keeps the
    /// result as long as it has space.
    pub chosen_by_caller: bool,
    /// How long ago the command was first sent, if this is a retry. An agent that does not know the
    /// id runs the command only if it has not evicted any id in that time.
    pub first_sent: Option<Duration>,
}

#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    /// A script for `sh`, of any length.
    Script(String),
    Argv(Vec<String>),
}

/// Runs one command outside any session. The command keeps running if the link drops.
#[derive(Clone, Serialize, Deserialize)]
pub struct Execute {
    pub once: CallId,
    pub program: Program,
    pub cwd: Option<String>,
    pub env: Env,
    pub user: Option<String>,
    pub stdin: Option<Bytes>,
    pub timeout: Option<Duration>,
    /// How many bytes of each stream to keep. A longer stream is cut to its head and tail, with a
    /// marker between them.
    pub output_cap: usize,
}
call!(Execute, "/execute" => Outcome, at most |call| Outcome::size_limit(call.output_cap));

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub ending: Ending,
    pub stdout: Bytes,
    pub stderr: Bytes,
    pub truncated: bool,
    pub duration: Duration,
    /// True if the session's shell ended during this command or since the previous command, so that
    /// its state is lost.
    pub shell_replaced: bool,
}

impl Outcome {
    pub(super) fn size_limit(output_cap: usize) -> usize {
        output_cap.saturating_mul(2).saturating_add(64 << 10)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The status is 127 for a missing program and 126 for a bad directory, with the reason on
    /// stderr.
    Exited(i32),
    Signaled(i32),
    Timeout,
    OutOfMemory,
    /// The command was killed because the sandbox was over its disk limit.
    OutOfDisk,
    /// A session's shell could not parse the text, so nothing ran. The output is the shell's error
    /// message.
    SyntaxError,
}
