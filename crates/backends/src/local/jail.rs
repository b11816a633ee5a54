//! Runs the `sandgate-jail` helper, which does the work inside user namespaces.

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
        let mut jail =
            Self { executable: sealed_memfd("sandgate-jail", JAIL)?, ids: ids::preferred() };
        if matches!(jail.ids, Ids::Subordinate { .. })
            && let Err(error) = jail.run(Path::new("/"), Task::Probe).await
        {
            tracing::warn!(%error, "subordinate ids are granted but cannot be used");
            jail.ids = Ids::Single;
        }
        Ok(jail)
    }

    /// Builds the command that runs `task` in `folder`. Of the gateway's environment variables, the
    /// helper gets only `PATH`.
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

    /// Runs `task` in `folder`, and returns the helper's standard output.
    pub(super) async fn run(&self, folder: &Path, task: Task) -> io::Result<Vec<u8>> {
        stdout_or_error(self.command(folder, task)?.output().await?)
    }

    /// Creates a folder that is owned by the sandboxes' root user.
    pub(super) fn create_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)?;
        self.chown_to_sandbox_root(path)
    }

    /// Makes the sandboxes' root user the owner of a file that the gateway created.
    pub(super) fn chown_to_sandbox_root(&self, path: &Path) -> io::Result<()> {
        match self.ids {
            Ids::Shifted { users, groups, .. } => {
                lchown(path, Some(users.first), Some(groups.first))
            }
            Ids::Subordinate { .. } | Ids::Single => Ok(()),
        }
    }

    /// Removes a folder that may contain files owned by sandbox users. Succeeds if the folder does
    /// not exist.
    pub(super) async fn remove(&self, tree: &Path) -> io::Result<()> {
        let tree = std::path::absolute(tree)?;
        // The gateway can remove the files itself unless they belong to subordinate ids.
        if matches!(self.ids, Ids::Subordinate { .. }) {
            return self.run(Path::new("/"), Task::Remove { tree }).await.map(drop);
        }
        // Use a plain thread, because shutdown would wait for one of tokio's blocking threads.
        let (done, removed) = oneshot::channel();
        thread::Builder::new().spawn(move || done.send(remove_tree(&tree)))?;
        removed.await.map_err(io::Error::other)?
    }
}

/// Returns the helper's standard output, or the error that the helper reported.
pub(super) fn stdout_or_error(output: Output) -> io::Result<Vec<u8>> {
    if output.status.success() {
        return Ok(output.stdout);
    }
    Err(match Failure::from_stderr(&String::from_utf8_lossy(&output.stderr)) {
        Some(failure) => io::Error::other(failure),
        None => io::Error::other(format!("the helper ended with {}", output.status)),
    })
}

/// Puts an executable in a sealed in-memory file, so that one sandbox cannot change the code that
/// later sandboxes run.
pub(super) fn sealed_memfd(name: &str, content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(content)?;
    fcntl_add_seals(
        &file,
        SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE,
    )?;
    Ok(file)
}
