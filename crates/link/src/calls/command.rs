//! Commands, and how they end.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Env, call};

/// Makes a command safe to send again: the agent runs each id once, and answers repeats with that run's result.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Once {
    pub id: [u8; 16],
    /// The caller chose the id and may repeat it much later, so keep the result as long as there is room.
    pub chosen_by_caller: bool,
    /// Set when the command may have arrived before: how long ago it was first sent. An agent that does
    /// not know the id runs it only if it has forgotten nothing in that time.
    pub first_sent: Option<Duration>,
}

#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    /// Text for `sh`, of any length.
    Script(String),
    Argv(Vec<String>),
}

/// Runs one command outside any session. It goes on if the link drops.
#[derive(Clone, Serialize, Deserialize)]
pub struct Execute {
    pub once: Once,
    pub program: Program,
    pub cwd: Option<String>,
    pub env: Env,
    pub user: Option<String>,
    pub stdin: Option<Bytes>,
    pub timeout: Option<Duration>,
    /// Bytes kept of each stream: past this, its head and tail with a mark between them.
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
    /// The session's shell was lost, during this command or since the last, and its state with it.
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
    /// A missing program is 127 and a bad directory 126, with the reason on stderr.
    Exited(i32),
    Signaled(i32),
    Timeout,
    OutOfMemory,
    /// A write killed it, because the sandbox was over its limit on disk.
    OutOfDisk,
    /// A session's shell could not parse the text, so nothing ran. Its complaint is the output.
    SyntaxError,
}
