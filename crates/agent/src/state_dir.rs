//! The folder in which the agent saves what must survive a restart or a snapshot.
//!
//! The workload can remove or replace the folder and anything in it. So reads accept only regular files
//! and have a size limit, no open can block, and writes first remove whatever is in their way.

use std::{
    fs::{self, File, OpenOptions, Permissions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

#[derive(Clone, Default)]
pub(crate) struct StateDir(PathBuf);

impl StateDir {
    pub(crate) fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// Opens a regular file for reading.
    pub(crate) fn open(&self, name: &str) -> io::Result<File> {
        open_regular_file(&self.0.join(name), File::options().read(true))
    }

    /// Returns `None` unless `name` is a regular file of at most `limit` bytes.
    pub(crate) fn read(&self, name: &str, limit: usize) -> Option<Vec<u8>> {
        let mut content = Vec::new();
        self.open(name).ok()?.take(limit as u64 + 1).read_to_end(&mut content).ok()?;
        (content.len() <= limit).then_some(content)
    }

    /// Replaces a file atomically. Only the agent's user can read the new file.
    pub(crate) fn write(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let path = self.repair()?.join(name);
        let draft = draft_of(&path);
        remove_entry(&draft)?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(content)?;
        // A rename replaces anything but a folder.
        fs::rename(&draft, &path).or_else(|_| {
            remove_entry(&path)?;
            fs::rename(&draft, &path)
        })
    }

    /// Opens a new file that has no name.
    pub(crate) fn temporary_file(&self) -> io::Result<File> {
        let path = self.repair()?.join(format!("{:016x}", crate::random::random()));
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        fs::remove_file(path).map(|()| file)
    }

    /// Appends to a file, which is created if it is missing.
    pub(crate) fn append(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let path = self.repair()?.join(name);
        let open = || open_regular_file(&path, File::options().append(true).create(true));
        let mut file = match open() {
            Err(_) if !fs::symlink_metadata(&path)?.is_file() => {
                remove_entry(&path).and_then(|()| open())?
            }
            opened => opened?,
        };
        file.write_all(content)
    }

    /// Removes whatever has this name, and any draft that [`Self::write`] left of it.
    pub(crate) fn remove(&self, name: &str) -> io::Result<()> {
        let path = self.repair()?.join(name);
        remove_entry(&path).and(remove_entry(&draft_of(&path)))
    }

    /// Returns the path of a subfolder, after making sure that it is a real folder.
    pub(crate) fn subfolder(&self, name: &str) -> io::Result<PathBuf> {
        let path = self.repair()?.join(name);
        ensure_folder(&path).map(|()| path)
    }

    /// Returns the state folder's path, after making sure that it is a real folder.
    pub(crate) fn repair(&self) -> io::Result<&Path> {
        ensure_folder(&self.0).map(|()| &*self.0)
    }
}

/// Removes a file of any type, or a folder with its content. A missing entry is not an error.
pub(crate) fn remove_entry(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => ensure_folder(path).and_then(|()| fs::remove_dir_all(path)),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

/// A symbolic link to a folder is replaced too, because a snapshot may not include the link's target.
fn ensure_folder(path: &Path) -> io::Result<()> {
    const OWNER_ACCESS: u32 = 0o700;
    match fs::symlink_metadata(path) {
        Ok(found) if !found.is_dir() => fs::remove_file(path).and_then(|()| fs::create_dir(path)),
        Ok(found) if found.mode() & OWNER_ACCESS == OWNER_ACCESS => Ok(()),
        Ok(found) => fs::set_permissions(path, Permissions::from_mode(found.mode() | OWNER_ACCESS)),
        Err(_) => fs::create_dir_all(path),
    }
}

fn open_regular_file(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW | libc::O_NOCTTY;
    let file = options.custom_flags(flags).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(ErrorKind::InvalidInput.into()) }
}

fn draft_of(path: &Path) -> PathBuf {
    path.with_extension("new")
}
