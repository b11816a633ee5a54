//! The process that stays outside a sandbox for as long as that lives.
//!
//! It records how the sandbox ends, answers programs that ask how large it is, enforces its limit on
//! disk, and keeps its agent from starving. It is outside the sandbox's cgroup and out of the workload's sight, and needs no gateway.

mod affinity;
mod async_io;
mod disk_limit;
mod fuse;
mod size;
mod system_calls;
mod watchdog;

use std::{
    fs::File,
    io::{self, PipeReader, Read, Write},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::Result;
use parking_lot::Mutex;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    process::{Resource, Rlimit, getrlimit, setrlimit},
    stdio::dup2_stderr,
};
use sandgate_jail::{Plan, Processes};

pub(crate) use self::size::{Size, SizeFile};
use self::{disk_limit::DiskLimit, fuse::FileServer, system_calls::CallServer, watchdog::Watchdog};
use crate::{handover, namespaces::Child};

/// The workload can write to the agent's output, so only this much of it is kept.
const LOG_BYTES: usize = 1024;

/// What the keeper holds of a sandbox whose first process has just been made.
pub(crate) struct Keeper {
    pub init: Child,
    /// See [`sandgate_jail::entry`] for these two.
    pub record: File,
    pub changes: File,
    /// What the agent prints. It closes when the sandbox ends.
    pub printed: PipeReader,
    /// The init sends the descriptors for FUSE and for system calls over it, and then leaves it to the agent.
    pub socket: OwnedFd,
    /// A timer that the agent has too.
    pub watchdog: OwnedFd,
}

impl Keeper {
    pub(crate) fn run(mut self, plan: &Plan, mut size: Size) -> Result<()> {
        let processes = Processes::of(self.init.pid.as_raw_pid());
        let most_files = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files })?;
        size.count_memory_of(processes);

        let mut files = handover::receive(&self.socket)?.map(FileServer::new);
        while wait_for([Some(self.socket.as_fd()), files.as_ref().map(AsFd::as_fd)], None)?[0]
            .is_empty()
        {
            files.take_if(|files| files.answer(&mut size).is_err());
        }
        let disk = Arc::new(Mutex::new(DiskLimit::new(self.changes, processes)));
        let serve = |listener| CallServer::new(listener, processes, disk.clone());
        let mut calls = handover::receive(&self.socket)?.map(serve);
        thread::Builder::new().spawn(move || DiskLimit::watch(&disk, &self.socket))?;
        dup2_stderr(File::create("/dev/null")?)?;

        let mut watchdog = Watchdog::new(self.watchdog, plan.cgroup.as_ref(), processes);
        let mut log = Vec::new();
        loop {
            let sources = [
                Some(self.printed.as_fd()),
                files.as_ref().map(AsFd::as_fd),
                calls.as_ref().map(AsFd::as_fd),
                Some(watchdog.as_fd()),
            ];
            let [output, file, call, timer] = wait_for(sources, watchdog.wait())?;
            watchdog.act(!timer.is_empty());
            // These two end only when the sandbox is ending.
            files.take_if(|files| !file.is_empty() && files.answer(&mut size).is_err());
            calls.take_if(|_| call.contains(PollFlags::HUP));
            if let Some(calls) = calls.as_ref().filter(|_| !call.is_empty()) {
                calls.answer(&mut size);
            }
            if !output.is_empty() {
                let mut buffer = [0; LOG_BYTES];
                let length = self.printed.read(&mut buffer)?;
                if length == 0 {
                    break;
                }
                log.extend(&buffer[..length.min(LOG_BYTES - log.len())]);
            }
        }
        // A process that waits for either could otherwise not end.
        drop((files, calls));
        let status = self.init.wait()?;
        Ok(self.record.write_all(&[format!("{status}\n").into_bytes(), log].concat())?)
    }
}

/// Waits until one can be read or has closed, and gives the events of each.
fn wait_for<const N: usize>(
    sources: [Option<BorrowedFd>; N],
    limit: Option<Duration>,
) -> io::Result<[PollFlags; N]> {
    let mut polled =
        Vec::from_iter(sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)));
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    retry_on_intr(|| poll(&mut polled, limit.as_ref()))?;
    let mut events = polled.iter().map(PollFd::revents);
    Ok(sources.map(|source| source.and_then(|_| events.next()).unwrap_or(PollFlags::empty())))
}
