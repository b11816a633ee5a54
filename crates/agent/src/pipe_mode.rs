//! Lets other users open a pipe by a name such as `/dev/stderr`.

use std::{io, os::fd::AsFd};

use rustix::{fs::Mode, io::Errno};

/// Does nothing on gVisor, which refuses to change a pipe's mode.
pub(crate) fn set(pipe: impl AsFd, mode: u32) -> io::Result<()> {
    match rustix::fs::fchmod(pipe, Mode::from_raw_mode(mode)) {
        Ok(()) | Err(Errno::PERM) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
