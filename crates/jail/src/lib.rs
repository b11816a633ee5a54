//! The requests that the gateway can make of the `sandgate-jail` helper, and code that both share.
//!
//! The kernel lets only a single-threaded process enter a user namespace, so the gateway hands such
//! work to the helper. The helper takes one [`Request`] as JSON, and writes any [`Failure`] to
//! standard error.

mod cgroup;
mod failure;
mod ids;
mod network;
mod plan;
mod processes;
mod remove;
mod reserve;

use std::path::PathBuf;

pub use cgroup::{Cgroup, MemoryUse, number_after, read_number};
pub use failure::{Failure, errno_of, with_context};
pub use ids::{Ids, Range};
pub use network::{Destination, NetworkPlan, RESOLVER, is_public, is_routable};
pub use plan::{Overlay, Plan, Root, entry};
pub use processes::Processes;
pub use remove::remove_tree;
pub use reserve::{Resource, ResourceLevel};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub ids: Ids,
    pub task: Task,
}

/// Paths are relative to the helper's working folder, because the sandboxes' root may not have
/// permission to reach that folder from `/`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    /// Succeeds if the ids can be mapped.
    Probe,
    /// Waits for a [`Plan`] on standard input, starts that sandbox, and runs until the sandbox
    /// ends.
    Boot,
    /// Stops or continues every process in the sandbox whose first process is `init`.
    Suspend { init: i32, stop: bool },
    /// Prints how many bytes and how many files a sandbox takes on the disk.
    MeasureDisk { folder: PathBuf, init: i32 },
    /// Copies a sandbox's changes into an empty folder that belongs to the sandboxes' root, in passes.
    /// Each line of standard input is a `PassStart` as JSON, and is answered with an empty line once
    /// that pass has ended. At the end of the input it completes the copy, and prints its size.
    Copy { from: PathBuf, to: PathBuf },
    /// Runs [`remove_tree`] with privileges over all of the sandboxes' ids.
    Remove { tree: PathBuf },
    /// Unpacks the tar stream on standard input into a new overlay folder, and prints its size. Stops
    /// at a size above `limit`.
    UnpackLayer { folder: PathBuf, limit: u64 },
    /// Prints the working folder, which is in the overlay's format, as a tar stream.
    PackLayer { left_out: Vec<PathBuf> },
    /// Succeeds if sandboxes can be given a network.
    ProbeNetwork { plan: NetworkPlan },
    /// Gives the sandbox whose first process is `init` a network, until that process ends.
    AttachNetwork { plan: NetworkPlan, init: i32 },
}
