//! Reads and writes whole files, as streams.
//!
//! The agent uses its own permissions, as `docker cp` does. Chunks are read and written on the
//! agent's main thread, because the page cache takes less time than a switch to another thread.

mod deferred_close;
mod read;
mod write;

pub(crate) use read::read;
pub(crate) use write::{create_folders, write};

use self::deferred_close::DeferredClose;
use crate::{disk::Disk, workspace::Workspace};

pub(crate) struct Files {
    workspace: &'static Workspace,
    disk: &'static Disk,
    deferred_close: DeferredClose,
}

impl Files {
    pub(crate) fn new(workspace: &'static Workspace, disk: &'static Disk) -> Self {
        Self { workspace, disk, deferred_close: DeferredClose::new() }
    }
}

fn not_a_file(metadata: &std::fs::Metadata) -> std::io::Error {
    let what = if metadata.is_dir() { "a directory" } else { "a pipe, socket or device" };
    std::io::Error::new(std::io::ErrorKind::InvalidInput, format!("it is {what}, not a file"))
}
