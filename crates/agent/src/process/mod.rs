//! Starts child processes, and reaps every child or orphan that ends in the sandbox.
//!
//! No other module may start or wait for a child, because the reaper would take its exit status.

mod launch;
mod tag;

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    io,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
};

use futures::{FutureExt, future::Shared};
use parking_lot::Mutex;
use rustix::{
    fs::Access,
    io::Errno,
    process::{Pid, Rlimit, Signal, WaitOptions},
};
use sandgate_link::{Refusal, calls::Ending};
pub(crate) use tag::{Tag, all_processes};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use crate::{
    account::Account,
    environment::{DEFAULT_PATH, Variables},
    limits::Limits,
};

/// A process to start, as the leader of a new session.
pub(crate) struct Spawn<'a> {
    pub program: &'a Path,
    /// The first argument is the program's name.
    pub argv: &'a [&'a str],
    pub env: &'a Variables,
    pub cwd: &'a Path,
    pub user: &'a Account,
    /// `None` stands for `/dev/null`.
    pub stdio: [Option<BorrowedFd<'a>>; 3],
}

pub(crate) enum SpawnError {
    /// The command itself is at fault. A shell would report the failure with this status and
    /// message.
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
    /// Every process that the child starts inherits this tag.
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

    /// Does nothing once the child has ended, because its process id may have been reused.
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

    /// Kills the child and all its descendants, even those that have left its process group.
    pub(crate) async fn kill_all(&self) {
        self.signal_group(Signal::KILL);
        self.tag.kill_all(None).await;
    }
}

pub(crate) struct Children {
    waiting: Mutex<HashMap<Pid, oneshot::Sender<Ending>>>,
    null: std::fs::File,
    /// The agent's original limit on open files. Commands get this limit, not the agent's raised
    /// limit.
    open_files: Rlimit,
}

impl Children {
    pub(crate) fn new() -> io::Result<Self> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        Ok(Self {
            open_files: launch::reset_inherited_state(),
            null: std::fs::File::options().read(true).write(true).open("/dev/null")?,
            waiting: Mutex::default(),
        })
    }

    pub(crate) fn spawn(&self, spawn: &Spawn, limits: &Limits) -> Result<Child, SpawnError> {
        let tag = Tag::new();
        let pid = launch::launch(spawn, tag, &self.null, self.open_files, limits)?;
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
                    // Yield now and then. Under a fork bomb this loop never ends, and timers must
                    // still fire.
                    tokio::task::consume_budget().await;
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
    search(name, folders, cwd)?.ok_or_else(|| SpawnError::Command {
        status: 127,
        message: format!("{name}: command not found"),
    })
}

/// Finds `sh` or `bash`, regardless of the `PATH` that the caller has set.
pub(crate) fn find_shell(name: &str) -> Result<PathBuf, SpawnError> {
    let mut folders = OsString::from("/bin:");
    folders.extend(std::env::var_os("PATH").into_iter().flat_map(|path| [path, ":".into()]));
    folders.push(DEFAULT_PATH);
    search(name, &folders, Path::new("/"))?.ok_or_else(|| {
        Refusal::invalid(format!("the sandbox has no shell: /bin/{name} is missing")).into()
    })
}

/// Fails if files of this name exist but none is executable.
fn search(name: &str, folders: &OsStr, cwd: &Path) -> Result<Option<PathBuf>, SpawnError> {
    let mut forbidden = None;
    for path in std::env::split_paths(folders).map(|folder| cwd.join(folder).join(name)) {
        match rustix::fs::access(&path, Access::EXEC_OK) {
            Ok(()) if path.is_file() => return Ok(Some(path)),
            Err(Errno::ACCESS) if path.is_file() => _ = forbidden.get_or_insert(path),
            _ => {}
        }
    }
    let denied = |path: PathBuf| format!("{}: permission denied", path.display());
    forbidden
        .map_or(Ok(None), |path| Err(SpawnError::Command { status: 126, message: denied(path) }))
}
