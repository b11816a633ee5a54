//! Registers descriptors with tokio for which it has no dedicated type.

use std::{io, os::fd::OwnedFd};

use rustix::fs::OFlags;
use tokio::io::unix::AsyncFd;

#[expect(unsafe_code)]
pub(crate) fn register(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK)?;
    // SAFETY: the descriptor is owned, so it stays open for as long as it is registered.
    Ok(unsafe { AsyncFd::register(fd) }?)
}
