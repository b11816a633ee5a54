//! Lets other users open a pipe by a name such as `/dev/stderr`.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use rustix::{fs::Mode, io::Errno};

use crate::account::Account;

/// Set once the kernel has refused to change a pipe's mode, as gVisor does.
static MODE_IS_FIXED: AtomicBool = AtomicBool::new(false);

pub(crate) fn set(pipe: impl AsFd, mode: u32) -> io::Result<()> {
    match rustix::fs::fchmod(pipe, Mode::from_raw_mode(mode)) {
        Err(Errno::PERM) => MODE_IS_FIXED.store(true, Relaxed),
        other => other?,
    }
    Ok(())
}

/// Where [`set`] has no effect, makes `user` the owner of a new process's pipes.
pub(crate) fn hand_over(stdio: [Option<BorrowedFd>; 3], user: &Account) -> io::Result<()> {
    if !MODE_IS_FIXED.load(Relaxed) {
        return Ok(());
    }
    stdio.into_iter().flatten().try_for_each(|pipe| user.take_ownership(pipe))
}
