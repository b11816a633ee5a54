//! Background processes. They belong to the agent, so they outlive the link and the gateway.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{CallId, Ending, Env, Program, call};

/// Starts a process and returns immediately. If the program or directory is missing, the reply
/// describes a process that has already ended.
#[derive(Clone, Serialize, Deserialize)]
pub struct StartProcess {
    pub once: CallId,
    pub spec: ProcessSpec,
    /// True if a [`ReadOutput`] call will follow. The agent then drops no output while it waits,
    /// for up to ten seconds.
    pub await_reader: bool,
}
call!(StartProcess, "/processes/start" => Process);

#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct ProcessSpec {
    pub program: Program,
    pub cwd: Option<String>,
    pub env: Env,
    pub user: Option<String>,
    /// The caller's own name for the process.
    pub tag: Option<String>,
    pub input: Input,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    Nothing,
    Pipe,
    /// All output then arrives as [`Channel::Stdout`].
    Terminal(TerminalSize),
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
}

/// Identifies a process. A pid or tag that has been reused selects the latest process that had it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selector {
    Id(String),
    Pid(u32),
    Tag(String),
}

impl fmt::Display for Selector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => write!(formatter, "id {id}"),
            Self::Pid(pid) => write!(formatter, "pid {pid}"),
            Self::Tag(tag) => write!(formatter, "tag {tag}"),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    pub id: String,
    /// `None` if the program could not be started.
    pub pid: Option<u32>,
    /// A spec larger than 16 KiB is shortened to the start of its command, with no variables.
    pub spec: ProcessSpec,
    pub started_at: SystemTime,
    pub exit: Option<Exit>,
    /// How much output the process has written so far.
    pub written: Offsets,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub ending: Ending,
    pub duration: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    Stdout,
    Stderr,
}

impl Channel {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

/// A position in a process's output, as a byte count for each channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offsets {
    pub stdout: u64,
    pub stderr: u64,
}

impl std::ops::Index<Channel> for Offsets {
    type Output = u64;

    fn index(&self, channel: Channel) -> &u64 {
        match channel {
            Channel::Stdout => &self.stdout,
            Channel::Stderr => &self.stderr,
        }
    }
}

impl std::ops::IndexMut<Channel> for Offsets {
    fn index_mut(&mut self, channel: Channel) -> &mut u64 {
        match channel {
            Channel::Stdout => &mut self.stdout,
            Channel::Stderr => &mut self.stderr,
        }
    }
}

/// Describes a process, once it has ended or `wait` has passed.
#[derive(Clone, Serialize, Deserialize)]
pub struct WaitProcess {
    pub process: Selector,
    pub wait: Duration,
}
call!(WaitProcess, "/processes/wait" => Process);

/// Lists the running processes and the ended processes that the agent still remembers, oldest
/// first.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ListProcesses;
call!(ListProcesses, "/processes/list" => Vec<Process>, at most |_| 32 << 20);

/// Reads output, as a payload of [`OutputEvent`] records. Output that a connected reader has not
/// read is never dropped. The process blocks instead.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadOutput {
    pub process: Selector,
    /// Where to start. `None` starts at the reply's `written`, so only new output is sent.
    pub from: Option<Offsets>,
    /// Whether to continue until the process ends, rather than stop at the reply's `written`.
    pub follow: bool,
}
call!(ReadOutput, "/processes/output" => Process);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputEvent {
    /// If `offset` is past the reader's position, the output in between was dropped.
    Data { channel: Channel, offset: u64, data: Bytes },
    /// The last event of a process that has ended.
    Exit(Exit),
}

/// Writes to the process's pipe or terminal, and returns once all the data has been accepted.
#[derive(Clone, Serialize, Deserialize)]
pub struct WriteInput {
    pub once: CallId,
    pub process: Selector,
    pub data: Bytes,
    /// Whether to close the pipe afterwards. A terminal cannot be closed, so send it byte 4
    /// (Ctrl-D) instead.
    pub close: bool,
}
call!(WriteInput, "/processes/input" => ());

#[derive(Clone, Serialize, Deserialize)]
pub struct ResizeTerminal {
    pub process: Selector,
    pub size: TerminalSize,
}
call!(ResizeTerminal, "/processes/resize" => ());

/// Signals the process's group. `SIGKILL` reaches all of its descendants. The reply says whether
/// the process was still running.
#[derive(Clone, Serialize, Deserialize)]
pub struct SignalProcess {
    pub once: CallId,
    pub process: Selector,
    pub signal: i32,
}
call!(SignalProcess, "/processes/signal" => bool);
