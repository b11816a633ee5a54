//! Reads and writes whole files, as streams.
//!
//! The agent acts with its own rights, as `docker cp` does. Each chunk moves on the agent's one thread: it
//! comes from or goes to the page cache, in less time than a hand-over to another thread takes.

mod read;
mod replaced;
mod write;

pub(crate) use read::read;
pub(crate) use write::{create_folders, write};

use self::replaced::Replaced;
use crate::{disk::Disk, workspace::Workspace};

pub(crate) struct Files {
    workspace: &'static Workspace,
    disk: &'static Disk,
    replaced: Replaced,
}

impl Files {
    pub(crate) fn new(workspace: &'static Workspace, disk: &'static Disk) -> Self {
        Self { workspace, disk, replaced: Replaced::new() }
    }
}

fn not_a_file(metadata: &std::fs::Metadata) -> std::io::Error {
    let what = if metadata.is_dir() { "a directory" } else { "a pipe, socket or device" };
    std::io::Error::new(std::io::ErrorKind::InvalidInput, format!("it is {what}, not a file"))
}
