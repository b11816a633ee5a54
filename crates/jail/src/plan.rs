//! The description of one run of a sandbox, which the gateway sends to the helper.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use crate::Cgroup;

/// The names in a sandbox's folder that both the gateway and the helper use.
pub mod entry {
    /// Holds the upper layer of each mount, named by its index. It belongs to the sandboxes' root.
    pub const CHANGES: &str = "changes";
    /// Overlayfs's scratch space. It belongs to the sandboxes' root, and is empty at each boot.
    pub const WORK: &str = "work";
    /// This file is locked while the sandbox runs. Its first line is the agent's process id. Once
    /// the agent has ended, its exit status follows, and then the beginning of its output.
    pub const INIT: &str = "init";
    pub const SOCKET: &str = "agent.sock";
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The sandbox's own folder. [`entry`] lists what it holds.
    pub folder: PathBuf,
    pub root: Root,
    /// The sandbox runs a step of a build, so the folders that it would get would end up in the image.
    pub for_build: bool,
    pub resolv_conf: String,
    /// Without a cgroup, the limits on memory and processes are set on each process.
    pub cgroup: Option<Cgroup>,
    pub memory_bytes: u64,
    pub max_processes: u32,
    /// How many CPUs programs see.
    pub cpus: u32,
    /// The agent exits if no gateway configures it within this time.
    pub deadline: Duration,
}

/// A sandbox's initial file system, and the variables, directory and user with which programs
/// start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Root {
    /// The first mount is `/`.
    pub mounts: Vec<Overlay>,
    /// True if no sandbox has run on these files, so that they lack `/etc/hosts` and the like.
    pub pristine: bool,
    /// Each variable has the form `NAME=value`.
    pub env: Vec<String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overlay {
    pub target: PathBuf,
    /// The topmost layer comes first.
    pub layers: Vec<PathBuf>,
    /// Whether the machine's own folder at `target` lies beneath the layers.
    pub over_machine: bool,
}
