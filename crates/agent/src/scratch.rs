//! Temporary files and named pipes that carry commands to a shell and output back.
//!
//! They are created in `/dev/shm`, which is fast and works on a full disk. The fallback is the
//! state folder.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::{
        fd::OwnedFd,
        unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, Mode, OFlags},
    process::geteuid,
};
use sandgate_link::Refusal;

use crate::{
    account::Account,
    random::random,
    state_dir::{StateDir, remove_entry},
};

const DRAFT_PREFIX: &str = ".sandgate-";

pub(crate) struct Scratch {
    in_memory: PathBuf,
    state_dir: StateDir,
}

/// The path of a temporary file. Dropping the value removes the file.
pub(crate) struct ScratchPath(pub PathBuf);

impl Drop for ScratchPath {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Scratch {
    pub(crate) fn new(state_dir: &StateDir) -> Self {
        let in_memory = format!("/dev/shm/.sandgate-{}", geteuid().as_raw());
        Self { in_memory: in_memory.into(), state_dir: state_dir.clone() }
    }

    /// Creates a file that only `reader` can read.
    pub(crate) fn file(&self, text: &str, reader: &Account) -> Result<ScratchPath, Refusal> {
        let made = self.create(|path| {
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
            reader.take_ownership(&file)?;
            file.write_all(text.as_bytes())
        });
        Ok(made?.0)
    }

    /// Creates a named pipe, and opens its read end.
    pub(crate) fn fifo(&self) -> Result<(ScratchPath, OwnedFd), Refusal> {
        self.create(|path| {
            rustix::fs::mkfifoat(CWD, path, Mode::RUSR)?;
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            Ok(rustix::fs::open(path, flags, Mode::empty())?)
        })
    }

    fn create<T>(
        &self,
        make: impl Fn(&Path) -> io::Result<T>,
    ) -> Result<(ScratchPath, T), Refusal> {
        let create_in = |folder: &Path| {
            ensure_own_folder(folder)?;
            let path = ScratchPath(folder.join(format!("{:016x}", random())));
            let made = make(&path.0)?;
            io::Result::Ok((path, made))
        };
        let created = create_in(&self.in_memory).or_else(|_| {
            let on_disk = self.state_dir.repair()?.join("run");
            ensure_own_folder(&on_disk).or_else(|_| remove_entry(&on_disk))?;
            create_in(&on_disk)
        });
        created.map_err(|error| Refusal::cannot("hand the command to the shell", error))
    }
}

/// Creates the folder if it is missing, and fails if it is not the agent's own. The workload may
/// remove or replace it at any time.
fn ensure_own_folder(folder: &Path) -> io::Result<()> {
    match fs::symlink_metadata(folder) {
        Ok(found) if found.is_dir() && found.uid() == geteuid().as_raw() => Ok(()),
        Ok(_) => Err(io::ErrorKind::AlreadyExists.into()),
        Err(_) => {
            folder.parent().map(fs::create_dir_all).transpose()?;
            fs::create_dir(folder)?;
            // Every user can open files in the folder, but no other user can list it.
            fs::set_permissions(folder, Permissions::from_mode(0o711))
        }
    }
}

/// Formats the path as one quoted shell word.
impl std::fmt::Display for ScratchPath {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&shlex::try_quote(&self.0.to_string_lossy()).map_err(|_| std::fmt::Error)?)
    }
}

/// Returns a name for a draft: a temporary file or folder that is later renamed to its target.
pub(crate) fn draft_name() -> String {
    format!("{DRAFT_PREFIX}{:016x}", random())
}

pub(crate) fn is_draft(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(DRAFT_PREFIX.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fallback_folder_replaces_a_pipe_in_its_way() {
        for place in ["state", "state/run"] {
            let folder = tempfile::tempdir().unwrap();
            let pipe = folder.path().join(place);
            fs::create_dir_all(pipe.parent().unwrap()).unwrap();
            rustix::fs::mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
            let state_dir = StateDir::new(folder.path().join("state"));
            let scratch = Scratch { in_memory: pipe, state_dir };
            let file = scratch.file("text", &Account::current()).unwrap();
            assert_eq!(fs::read(&file.0).unwrap(), b"text");
        }
    }
}
