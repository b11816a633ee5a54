//! A sandbox's folder, and the state that is stored in it.

use std::{
    fs::{self, File, TryLockError},
    io::{self, BufRead, BufReader},
    os::fd::{AsRawFd, OwnedFd},
    path::PathBuf,
    time::Duration,
};

use jiff::Timestamp;
use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};
use sandgate_jail::{Cgroup, Resource, Root, entry};
use sandgate_link::calls::exit_status;
use sandgate_link::unix::Socket;
use sandgate_model::{EndReason, Resources, SandboxId};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::UnixStream,
};

use super::{
    cgroup,
    storage::{PINS, if_present},
};
use crate::Health;

const RECORD: &str = "record.json";
const KILLED: i32 = 128 + libc::SIGKILL;

/// Everything that is needed to boot a sandbox again.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SandboxRecord {
    pub root: Root,
    pub resources: Resources,
    pub network: bool,
    #[serde(default)]
    pub for_build: bool,
    pub cgroup: Option<Cgroup>,
}

/// A state that is recorded by the presence of a file in the sandbox's folder.
#[derive(Clone, Copy)]
pub(super) enum Marker {
    Paused,
    Halted,
    /// The sandbox is frozen for a part of a snapshot.
    FrozenForSnapshot,
    Evicted(Resource),
}

#[derive(Clone)]
pub(super) struct Sandbox {
    pub id: SandboxId,
    pub folder: PathBuf,
}

impl Sandbox {
    pub(super) fn pins(&self) -> PathBuf {
        self.folder.join(PINS)
    }

    pub(super) fn changes(&self) -> PathBuf {
        self.folder.join(entry::CHANGES)
    }

    pub(super) fn record(&self) -> io::Result<SandboxRecord> {
        Ok(serde_json::from_slice(&fs::read(self.folder.join(RECORD))?)?)
    }

    /// Replaces the record atomically, because a stopped sandbox with a truncated record could
    /// never boot again.
    pub(super) fn save(&self, record: &SandboxRecord) -> io::Result<()> {
        let draft = self.folder.join(RECORD).with_extension("draft");
        fs::write(&draft, serde_json::to_vec(record)?)?;
        fs::rename(draft, self.folder.join(RECORD))
    }

    pub(super) fn has_marker(&self, marker: Marker) -> bool {
        self.path_of(marker).exists()
    }

    pub(super) fn set_marker(&self, marker: Marker) -> io::Result<()> {
        fs::write(self.path_of(marker), "")
    }

    pub(super) fn clear_marker(&self, marker: Marker) -> io::Result<()> {
        if_present(fs::remove_file(self.path_of(marker))).map(drop)
    }

    /// Creates the marker by renaming the socket, which is no longer needed. The disk may be too
    /// full for a new file.
    pub(super) fn mark_evicted(&self, resource: Resource) -> io::Result<()> {
        fs::rename(self.folder.join(entry::SOCKET), self.path_of(Marker::Evicted(resource)))
    }

    /// The resource that the machine was short of, if the sandbox was evicted.
    pub(super) fn evicted_for(&self) -> Option<Resource> {
        Resource::ALL.into_iter().find(|resource| self.has_marker(Marker::Evicted(*resource)))
    }

    fn path_of(&self, marker: Marker) -> PathBuf {
        self.folder.join(match marker {
            Marker::Paused => "paused",
            Marker::Halted => "halted",
            Marker::FrozenForSnapshot => "held",
            Marker::Evicted(Resource::Memory) => "evicted-for-memory",
            Marker::Evicted(Resource::Disk) => "evicted-for-disk",
            Marker::Evicted(Resource::Inodes) => "evicted-for-inodes",
            Marker::Evicted(Resource::Pids) => "evicted-for-pids",
        })
    }

    pub(super) async fn connect(&self) -> io::Result<Socket> {
        // A socket's path may have only 107 bytes, and the data folder's can be longer.
        let folder = File::open(&self.folder)?;
        let path = format!("/proc/self/fd/{}/{}", folder.as_raw_fd(), entry::SOCKET);
        Socket::new(UnixStream::connect(path).await?)
    }

    /// The sandbox's first process, unless it has ended.
    pub(super) fn init(&self) -> io::Result<Option<Init>> {
        let Some(file) = if_present(File::open(self.folder.join(entry::INIT)))? else {
            return Ok(None);
        };
        let Some(pid) = numbers(&file)?.first().and_then(|pid| Pid::from_raw(*pid)) else {
            return Ok(None);
        };
        let handle = pidfd_open(pid, PidfdFlags::empty());
        // Check the lock after opening the pidfd. Once the lock is released, the pid may belong to
        // an unrelated process.
        if !is_locked(&file)? {
            return Ok(None);
        }
        match handle {
            Ok(handle) => Ok(Some(Init { pid: pid.as_raw_pid(), handle })),
            Err(Errno::SRCH) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn health(&self) -> io::Result<Health> {
        if self.has_marker(Marker::Halted) {
            return Ok(Health::Paused);
        }
        let Some(file) = if_present(File::open(self.folder.join(entry::INIT)))? else {
            return Ok(if self.folder.try_exists()? { Health::Starting } else { Health::Gone });
        };
        if let Some(resource) = self.evicted_for() {
            let at = Timestamp::try_from(self.folder.metadata()?.modified()?).ok();
            return Ok(Health::Ended {
                reason: EndReason::Evicted,
                detail: eviction_cause(resource),
                at,
            });
        }
        if is_locked(&file)? {
            return Ok(if self.has_marker(Marker::Paused) {
                Health::Paused
            } else {
                Health::Running
            });
        }
        let Some(&status) = numbers(&file)?.get(1) else {
            let detail = "the sandbox was killed from outside, or the machine restarted".into();
            return Ok(Health::Ended { reason: EndReason::BackendLost, detail, at: None });
        };
        let at_own_limit = || cgroup::oom_kill_was_at_own_limit(&self.record().ok()?.cgroup?);
        let lost_a_process = || (EndReason::Evicted, crate::MACHINE_OUT_OF_MEMORY.into());
        let (reason, detail) = match status {
            exit_status::IDLE => (EndReason::Idle, "the sandbox ended itself when idle".into()),
            exit_status::LIFETIME => (EndReason::Lifetime, "the sandbox's time ran out".into()),
            exit_status::MACHINE_OUT_OF_MEMORY => lost_a_process(),
            KILLED if at_own_limit() == Some(false) => lost_a_process(),
            KILLED if at_own_limit() == Some(true) => {
                (EndReason::OutOfMemory, "the kernel killed the agent to free memory".into())
            }
            _ => (EndReason::BackendLost, self.describe_exit(status)),
        };
        let at = Timestamp::try_from(file.metadata()?.modified()?).ok();
        Ok(Health::Ended { reason, detail, at })
    }

    /// Why the agent has ended, if it has. The keeper takes a moment to record that.
    pub(super) async fn cause_of_end(&self) -> Option<String> {
        for _ in 0..20 {
            if let Ok(Health::Ended { detail, .. }) = self.health() {
                return Some(detail);
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        None
    }

    fn describe_exit(&self, status: i32) -> String {
        let record = fs::read(self.folder.join(entry::INIT)).unwrap_or_default();
        match String::from_utf8_lossy(&record).splitn(3, '\n').nth(2).unwrap_or_default().trim() {
            "" => format!("the agent ended with status {status}"),
            log => format!("the agent ended with status {status}: {log}"),
        }
    }
}

pub(super) struct Init {
    pub pid: i32,
    handle: OwnedFd,
}

impl Init {
    /// Kills the first process. The kernel then kills all other processes in the sandbox.
    pub(super) fn kill(&self) -> io::Result<()> {
        self.signal(Signal::KILL)
    }

    pub(super) fn signal(&self, signal: Signal) -> io::Result<()> {
        match pidfd_send_signal(&self.handle, signal) {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns once no process of the sandbox is left.
    #[expect(unsafe_code, reason = "tokio has no safe way to wait on a descriptor")]
    pub(super) async fn wait_for_exit(self) -> io::Result<()> {
        // SAFETY: an `OwnedFd` names the same open file for as long as it lives.
        let handle = unsafe { AsyncFd::register_with_interest(self.handle, Interest::READABLE) }?;
        handle.readable().await.map(drop)
    }
}

pub(super) fn eviction_cause(resource: Resource) -> String {
    format!("the machine was short of {resource}, and of its sandboxes this one used the most")
}

fn numbers(file: &File) -> io::Result<Vec<i32>> {
    let lines = BufReader::new(file).lines().take(2).collect::<io::Result<Vec<_>>>()?;
    Ok(lines.iter().map_while(|line| line.parse().ok()).collect())
}

fn is_locked(file: &File) -> io::Result<bool> {
    match file.try_lock_shared() {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
