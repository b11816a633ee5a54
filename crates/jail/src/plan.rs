//! One run of a sandbox, as the gateway describes it to the helper.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

/// The entries of a sandbox's folder that both sides use.
pub mod entry {
    /// The [`Plan`](super::Plan), as JSON.
    pub const PLAN: &str = "plan.json";
    /// Holds the upper layer of each mount, named by its index. It belongs to the sandboxes' root.
    pub const CHANGES: &str = "changes";
    /// Overlayfs's scratch space. It belongs to the sandboxes' root, and is empty at each boot.
    pub const WORK: &str = "work";
    /// Locked while the sandbox runs. Its first line is the agent's process id, and its second, once
    /// there is one, the agent's exit status.
    pub const INIT: &str = "init";
    pub const SOCKET: &str = "agent.sock";
    /// The beginning of what the agent prints.
    pub const LOG: &str = "log";
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub root: Root,
    pub resolv_conf: String,
    /// Without one, the two limits below are set on each process.
    pub cgroup: Option<Cgroup>,
    pub memory_bytes: u64,
    pub max_processes: u32,
    /// The agent ends itself if nobody configures it in this time.
    pub deadline: Duration,
}

/// A sandbox's files before it changes any, and how programs start among them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Root {
    /// The first is `/`.
    pub mounts: Vec<Overlay>,
    /// No sandbox has run on these files, so they lack `/etc/hosts` and the like.
    pub pristine: bool,
    /// Each is `NAME=value`.
    pub env: Vec<String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overlay {
    pub target: PathBuf,
    /// The topmost first.
    pub layers: Vec<PathBuf>,
    /// The machine's own folder at `target` lies beneath the layers.
    pub over_machine: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cgroup {
    V1 { memory: PathBuf, cpu: PathBuf, pids: PathBuf, freezer: PathBuf },
    V2(PathBuf),
}

impl Cgroup {
    pub fn folders(&self) -> Vec<&PathBuf> {
        match self {
            Self::V1 { memory, cpu, pids, freezer } => vec![memory, cpu, pids, freezer],
            Self::V2(folder) => vec![folder],
        }
    }

    /// The file with the line `oom_kill N`.
    pub fn oom_counter(&self) -> PathBuf {
        match self {
            Self::V1 { memory, .. } => memory.join("memory.oom_control"),
            Self::V2(folder) => folder.join("memory.events"),
        }
    }
}
