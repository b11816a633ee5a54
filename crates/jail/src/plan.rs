//! One run of a sandbox, as the gateway describes it to the helper.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use crate::Cgroup;

/// The entries of a sandbox's folder that both sides use.
pub mod entry {
    /// Holds the upper layer of each mount, named by its index. It belongs to the sandboxes' root.
    pub const CHANGES: &str = "changes";
    /// Overlayfs's scratch space. It belongs to the sandboxes' root, and is empty at each boot.
    pub const WORK: &str = "work";
    /// Locked while the sandbox runs. Its first line is the agent's process id. Once the agent has
    /// ended, its exit status follows, and then the beginning of what it printed.
    pub const INIT: &str = "init";
    pub const SOCKET: &str = "agent.sock";
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The sandbox's own. See [`entry`].
    pub folder: PathBuf,
    pub root: Root,
    pub resolv_conf: String,
    /// Without one, the limits on memory and processes are set on each process.
    pub cgroup: Option<Cgroup>,
    pub memory_bytes: u64,
    pub max_processes: u32,
    /// How many CPUs programs see.
    pub cpus: u32,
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
