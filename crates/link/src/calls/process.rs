//! Background processes. They belong to the agent, so they outlive the link and the gateway.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Ending, Env, Once, Program, call};

/// Starts a process and returns at once. A missing program or directory gives one that has already ended.
#[derive(Clone, Serialize, Deserialize)]
pub struct StartProcess {
    pub once: Once,
    pub spec: ProcessSpec,
    /// A [`ReadOutput`] is on its way, so for up to ten seconds drop none of the output that it will want.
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

/// Names a process. Pids and tags can be reused, and then mean the latest process that had them.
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
    /// Missing if the program could not be started.
    pub pid: Option<u32>,
    /// One past 16 KiB is given as the start of its command, with no variables.
    pub spec: ProcessSpec,
    pub started_at: SystemTime,
    pub exit: Option<Exit>,
    /// How much it has written so far.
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

/// A place in a process's output: a count of bytes for each channel.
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

/// Running processes and the ended ones that are still remembered, oldest first.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ListProcesses;
call!(ListProcesses, "/processes/list" => Vec<Process>, at most |_| 32 << 20);

/// Reads output, as a payload of [`OutputEvent`] records. Nothing that a connected reader has yet to see
/// is dropped: the process waits for it instead.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadOutput {
    pub process: Selector,
    /// Without this, from the reply's `written`, which is to say from now on.
    pub from: Option<Offsets>,
    /// Goes on until the process ends, rather than stopping at the reply's `written`.
    pub follow: bool,
}
call!(ReadOutput, "/processes/output" => Process);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputEvent {
    /// An `offset` past the reader's own means that what lay between was dropped.
    Data { channel: Channel, offset: u64, data: Bytes },
    /// The last event of a process that has ended.
    Exit(Exit),
}

/// Writes to the pipe or terminal, and returns when all of it has been taken.
#[derive(Clone, Serialize, Deserialize)]
pub struct WriteInput {
    pub once: Once,
    pub process: Selector,
    pub data: Bytes,
    /// Closes the pipe afterwards. A terminal can't be closed: send it byte 4.
    pub close: bool,
}
call!(WriteInput, "/processes/input" => ());

#[derive(Clone, Serialize, Deserialize)]
pub struct ResizeTerminal {
    pub process: Selector,
    pub size: TerminalSize,
}
call!(ResizeTerminal, "/processes/resize" => ());

/// Signals the process's group; `SIGKILL` reaches all that it started. Replies whether it was still running.
#[derive(Clone, Serialize, Deserialize)]
pub struct SignalProcess {
    pub once: Once,
    pub process: Selector,
    pub signal: i32,
}
call!(SignalProcess, "/processes/signal" => bool);
