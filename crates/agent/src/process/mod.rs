//! Starts processes, and reaps every one that ends in the sandbox.
//!
//! Nothing else in the agent may start or wait for a child: the reaper would take its status.

mod launch;
mod tag;

use std::{
    collections::HashMap,
    ffi::OsStr,
    io,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
};

use futures::{FutureExt, future::Shared};
use parking_lot::Mutex;
use rustix::{
    fs::Access,
    process::{Pid, Rlimit, Signal, WaitOptions},
};
use sandgate_link::{Refusal, RefusalKind, calls::Ending};
pub(crate) use tag::{Tag, all_processes};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use crate::{
    account::Account,
    environment::{DEFAULT_PATH, Variables},
};

/// A process to start, as the leader of a new session.
pub(crate) struct Spawn<'a> {
    pub program: &'a Path,
    /// With the program's name first.
    pub argv: &'a [&'a str],
    pub env: &'a Variables,
    pub cwd: &'a Path,
    pub user: &'a Account,
    /// `None` is `/dev/null`.
    pub stdio: [Option<BorrowedFd<'a>>; 3],
}

pub(crate) enum SpawnError {
    /// The command's own fault, which a shell would report with this status and message.
    Command {
        status: i32,
        message: String,
    },
    Refused(Refusal),
}

impl From<Refusal> for SpawnError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<SpawnError> for Refusal {
    fn from(error: SpawnError) -> Self {
        match error {
            SpawnError::Command { message, .. } => Self::invalid(message),
            SpawnError::Refused(refusal) => refusal,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Child {
    pub pid: Pid,
    /// Carried by all that the child starts.
    pub tag: Tag,
    exit: Shared<oneshot::Receiver<Ending>>,
}

impl Child {
    pub(crate) async fn wait(&self) -> Ending {
        self.exit.clone().await.expect("the reaper outlives every child")
    }

    pub(crate) fn has_ended(&self) -> bool {
        tokio::task::unconstrained(self.exit.clone()).now_or_never().is_some()
    }

    /// Does nothing once the child has ended, when its number may be another's.
    pub(crate) fn signal(&self, signal: Signal) {
        if !self.has_ended() {
            let _ = rustix::process::kill_process(self.pid, signal);
        }
    }

    pub(crate) fn signal_group(&self, signal: Signal) {
        if !self.has_ended() {
            let _ = rustix::process::kill_process_group(self.pid, signal);
        }
    }

    /// Kills the child and all that it started, wherever that has moved.
    pub(crate) async fn kill_all(&self) {
        self.signal_group(Signal::KILL);
        self.tag.kill_all(None).await;
    }
}

pub(crate) struct Children {
    waiting: Mutex<HashMap<Pid, oneshot::Sender<Ending>>>,
    null: std::fs::File,
    /// What the agent began with, and commands get, before it raised its own.
    open_files: Rlimit,
}

impl Children {
    pub(crate) fn new() -> io::Result<Self> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        Ok(Self {
            open_files: launch::shed_inheritance(),
            null: std::fs::File::options().read(true).write(true).open("/dev/null")?,
            waiting: Mutex::default(),
        })
    }

    pub(crate) fn spawn(&self, spawn: &Spawn) -> Result<Child, SpawnError> {
        let tag = Tag::new();
        let pid = launch::launch(spawn, tag, &self.null, self.open_files)?;
        let (sender, exit) = oneshot::channel();
        self.waiting.lock().insert(pid, sender);
        Ok(Child { pid, tag, exit: exit.shared() })
    }

    pub(crate) fn reap(&self) -> io::Result<impl Future<Output = ()>> {
        let mut exits = signal(SignalKind::child())?;
        Ok(async move {
            loop {
                while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                    let ending = match status.terminating_signal() {
                        Some(signal) => Ending::Signaled(signal),
                        None => Ending::Exited(status.exit_status().unwrap_or_default()),
                    };
                    self.waiting.lock().remove(&pid).map(|waiter| waiter.send(ending));
                }
                exits.recv().await;
            }
        })
    }
}

/// Finds a program as a shell in `cwd` would.
pub(crate) fn find_program(name: &str, env: &Variables, cwd: &Path) -> Result<PathBuf, SpawnError> {
    if name.contains('/') {
        return Ok(name.into());
    }
    let folders = env.get(OsStr::new("PATH")).map_or(OsStr::new(""), |path| path);
    search(name, folders, cwd).ok_or_else(|| SpawnError::Command {
        status: 127,
        message: format!("{name}: command not found"),
    })
}

/// Finds `sh` or `bash`, whatever `PATH` the caller has set.
pub(crate) fn find_shell(name: &str) -> Result<PathBuf, Refusal> {
    let root = Path::new("/");
    search(name, "/bin".as_ref(), root)
        .or_else(|| search(name, &std::env::var_os("PATH")?, root))
        .or_else(|| search(name, DEFAULT_PATH.as_ref(), root))
        .ok_or_else(|| {
            let message = format!("the sandbox has no shell: /bin/{name} is missing");
            Refusal::new(RefusalKind::Invalid, message)
        })
}

fn search(name: &str, folders: &OsStr, cwd: &Path) -> Option<PathBuf> {
    std::env::split_paths(folders)
        .map(|folder| cwd.join(folder).join(name))
        .find(|path| rustix::fs::access(path, Access::EXEC_OK).is_ok() && path.is_file())
}
