//! The keeper: the process that stays outside a sandbox for the sandbox's whole life.
//!
//! It records how the sandbox ends, answers programs that ask for the memory size and CPU count,
//! enforces the disk limit, and keeps the agent from being starved of CPU. It runs outside the
//! sandbox's cgroup, is invisible to the workload, and needs no gateway.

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
use crate::{fd_passing, namespaces::Child};

/// The workload can write to the agent's output, so only this much of it is kept.
const LOG_BYTES: usize = 1024;

/// The keeper's handles on a sandbox whose init has just been created.
pub(crate) struct Keeper {
    pub init: Child,
    /// [`sandgate_jail::entry`] describes `record` (as `INIT`) and `changes`.
    pub record: File,
    pub changes: File,
    /// The agent's standard output and error. The pipe closes when the sandbox ends.
    pub agent_output: PipeReader,
    /// The init sends the FUSE and seccomp descriptors over this socket. After that, the agent uses
    /// it for the disk limit.
    pub socket: OwnedFd,
    /// The watchdog timer, which is shared with the agent.
    pub watchdog: OwnedFd,
}

impl Keeper {
    pub(crate) fn run(mut self, plan: &Plan, mut size: Size) -> Result<()> {
        let processes = Processes::of(self.init.pid.as_raw_pid());
        let most_files = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files })?;
        size.count_memory_of(processes);

        let mut files = fd_passing::receive(&self.socket)?.map(FileServer::new);
        while wait_for([Some(self.socket.as_fd()), files.as_ref().map(AsFd::as_fd)], None)?[0]
            .is_empty()
        {
            files.take_if(|files| files.answer(&mut size).is_err());
        }
        let disk = Arc::new(Mutex::new(DiskLimit::new(self.changes, processes)));
        let serve = |listener| CallServer::new(listener, processes, disk.clone());
        let mut calls = fd_passing::receive(&self.socket)?.map(serve);
        thread::Builder::new().spawn(move || DiskLimit::watch(&disk, &self.socket))?;
        dup2_stderr(File::create("/dev/null")?)?;

        let mut watchdog = Watchdog::new(self.watchdog, plan.cgroup.as_ref(), processes);
        let mut log = Vec::new();
        loop {
            let sources = [
                Some(self.agent_output.as_fd()),
                files.as_ref().map(AsFd::as_fd),
                calls.as_ref().map(AsFd::as_fd),
                Some(watchdog.as_fd()),
            ];
            let [output, file, call, timer] = wait_for(sources, watchdog.wait())?;
            watchdog.act(!timer.is_empty());
            // The FUSE and seccomp descriptors close only when the sandbox is ending.
            files.take_if(|files| !file.is_empty() && files.answer(&mut size).is_err());
            calls.take_if(|_| call.contains(PollFlags::HUP));
            if let Some(calls) = calls.as_ref().filter(|_| !call.is_empty()) {
                calls.answer(&mut size);
            }
            if !output.is_empty() {
                let mut buffer = [0; LOG_BYTES];
                let length = self.agent_output.read(&mut buffer)?;
                if length == 0 {
                    break;
                }
                log.extend(&buffer[..length.min(LOG_BYTES - log.len())]);
            }
        }
        // Close both, or a process that waits for an answer from either could not exit.
        drop((files, calls));
        let status = self.init.wait()?;
        Ok(self.record.write_all(&[format!("{status}\n").into_bytes(), log].concat())?)
    }
}

/// Waits until any source is readable or closed, and returns the events of each.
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
