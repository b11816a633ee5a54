//! Running the helper that works inside user namespaces.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{fd::AsRawFd, unix::fs::lchown},
    path::Path,
    process::{Output, Stdio},
    thread,
};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use sandgate_jail::{Failure, Ids, Request, Task, remove_tree};
use tokio::{process::Command, sync::oneshot};

use super::ids;

static JAIL: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/jail"));

pub(super) struct Jail {
    executable: File,
    pub ids: Ids,
}

impl Jail {
    pub(super) async fn new() -> io::Result<Self> {
        let mut jail = Self { executable: sealed("sandgate-jail", JAIL)?, ids: ids::preferred() };
        if matches!(jail.ids, Ids::Subordinate { .. })
            && let Err(error) = jail.run(Path::new("/"), Task::Probe).await
        {
            tracing::warn!(%error, "subordinate ids are granted but cannot be used");
            jail.ids = Ids::Single;
        }
        Ok(jail)
    }

    /// The helper, set to do `task` in `folder`. It gets none of the gateway's variables but `PATH`.
    pub(super) fn command(&self, folder: &Path, task: Task) -> io::Result<Command> {
        let mut command = Command::new(format!("/proc/self/fd/{}", self.executable.as_raw_fd()));
        command
            .arg0("sandgate-jail")
            .arg(serde_json::to_string(&Request { ids: self.ids, task })?)
            .current_dir(folder)
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .stdin(Stdio::null());
        Ok(command)
    }

    /// Does `task` in `folder`, and returns what it printed.
    pub(super) async fn run(&self, folder: &Path, task: Task) -> io::Result<Vec<u8>> {
        printed(self.command(folder, task)?.output().await?)
    }

    /// Makes a folder that belongs to the sandboxes' root.
    pub(super) fn create_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)?;
        self.hand_over(path)
    }

    /// Gives one of the gateway's files to the sandboxes' root.
    pub(super) fn hand_over(&self, path: &Path) -> io::Result<()> {
        match self.ids {
            Ids::Shifted { users, groups, .. } => {
                lchown(path, Some(users.first), Some(groups.first))
            }
            Ids::Subordinate { .. } | Ids::Single => Ok(()),
        }
    }

    /// Removes a folder that may hold sandboxes' files. One that is missing is no error.
    pub(super) async fn remove(&self, tree: &Path) -> io::Result<()> {
        let tree = std::path::absolute(tree)?;
        // Only subordinate ids are out of the gateway's own reach.
        if matches!(self.ids, Ids::Subordinate { .. }) {
            return self.run(Path::new("/"), Task::Remove { tree }).await.map(drop);
        }
        // Not on tokio's threads, for which a shutdown would wait.
        let (done, removed) = oneshot::channel();
        thread::Builder::new().spawn(move || done.send(remove_tree(&tree)))?;
        removed.await.map_err(io::Error::other)?
    }
}

/// What the helper printed, or why it failed.
pub(super) fn printed(output: Output) -> io::Result<Vec<u8>> {
    if output.status.success() {
        return Ok(output.stdout);
    }
    Err(match Failure::from_stderr(&String::from_utf8_lossy(&output.stderr)) {
        Some(failure) => io::Error::other(failure),
        None => io::Error::other(format!("the helper ended with {}", output.status)),
    })
}

/// An executable in memory that nobody can change, so that no sandbox can plant code in the next.
pub(super) fn sealed(name: &str, content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(content)?;
    fcntl_add_seals(
        &file,
        SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE,
    )?;
    Ok(file)
}
