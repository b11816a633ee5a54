//! The sandbox's disk usage, on a backend that measures it from outside. The measuring process is
//! called the keeper.
//!
//! While the sandbox is over its limit, the keeper lowers the file size limit of all the sandbox's
//! processes, including the agent.

use std::{fs::File, io, os::fd::OwnedFd};

use rustix::process::{Resource, getrlimit};
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::Mutex,
};

use crate::{random::random, readiness};

// The keeper's `disk_limit` module describes the messages.
const NO_ANSWER: u64 = 0;
const NO_LIMIT: u64 = u64::MAX;

pub(crate) struct Disk {
    keeper: Option<Mutex<AsyncFd<OwnedFd>>>,
    usual_file_limit: Option<u64>,
}

pub(crate) struct DiskUse {
    pub bytes: u64,
    pub limit: Option<u64>,
}

impl Disk {
    pub(super) fn new(keeper: Option<File>) -> io::Result<Self> {
        let keeper = keeper.map(|socket| readiness::register(socket.into())).transpose()?;
        // The backend only ever lowers the soft limit, and may have done so already.
        Ok(Self {
            keeper: keeper.map(Mutex::new),
            usual_file_limit: getrlimit(Resource::Fsize).maximum,
        })
    }

    pub(crate) fn is_over_limit(&self) -> bool {
        self.keeper.is_some() && getrlimit(Resource::Fsize).current != self.usual_file_limit
    }

    pub(crate) fn require_space(&self) -> io::Result<()> {
        if self.is_over_limit() {
            return Err(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                "the sandbox is over its `disk`",
            ));
        }
        Ok(())
    }

    /// If enough files have been removed, this lifts the file size limit immediately, so that the
    /// next call can write.
    pub(crate) async fn recount_if_over_limit(&self) {
        if self.is_over_limit() {
            self.count().await.ok();
        }
    }

    /// The keeper only ever lowers the limit, so a workload that replaces the agent cannot raise
    /// it.
    pub(crate) async fn limit_to(&self, bytes: u64) -> io::Result<()> {
        let Some(keeper) = &self.keeper else { return Ok(()) };
        send(&*keeper.lock().await, [NO_ANSWER, bytes]).await
    }

    pub(crate) async fn count(&self) -> io::Result<Option<DiskUse>> {
        let Some(keeper) = &self.keeper else { return Ok(None) };
        let (keeper, question) = (keeper.lock().await, random() | 1);
        send(&keeper, [question, NO_LIMIT]).await?;
        let mut answer = [[0; 8]; 3];
        // Skip any answers that were meant for earlier calls which were cancelled.
        while answer[0] != question.to_le_bytes() {
            let read = |socket: &OwnedFd| Ok(rustix::io::read(socket, answer.as_flattened_mut())?);
            if keeper.async_io(Interest::READABLE, read).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let [_, bytes, limit] = answer.map(u64::from_le_bytes);
        Ok(Some(DiskUse { bytes, limit: (limit != NO_LIMIT).then_some(limit) }))
    }
}

async fn send(keeper: &AsyncFd<OwnedFd>, message: [u64; 2]) -> io::Result<()> {
    let bytes = message.map(u64::to_le_bytes).concat();
    keeper
        .async_io(Interest::WRITABLE, |socket| Ok(rustix::io::write(socket, &bytes)?))
        .await
        .map(drop)
}
