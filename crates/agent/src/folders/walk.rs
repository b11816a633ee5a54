//! Walks a folder tree that the workload may be changing at the same time.

use std::{
    fs::{self, Metadata},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

/// Yields entries in order of name, each folder before its content. It does not follow links, and
/// skips entries that disappear during the walk.
pub(super) struct Walk {
    /// A stack of paths to visit, each with the number of levels to visit below it.
    pending: Vec<(PathBuf, u32)>,
}

impl Walk {
    pub(super) fn new(folder: &Path, depth: u32) -> io::Result<Self> {
        let mut walk = Self { pending: Vec::new() };
        walk.enter(folder, depth.max(1))?;
        Ok(walk)
    }

    pub(super) fn whole(folder: &Path) -> io::Result<Self> {
        Self::new(folder, u32::MAX)
    }

    fn enter(&mut self, folder: &Path, depth: u32) -> io::Result<()> {
        let start = self.pending.len();
        for entry in fs::read_dir(folder)? {
            self.pending.push((entry?.path(), depth - 1));
        }
        self.pending[start..].sort_unstable_by(|a, b| b.0.as_os_str().cmp(a.0.as_os_str()));
        Ok(())
    }

    fn visit(&mut self, path: &Path, depth: u32) -> io::Result<Metadata> {
        let metadata = fs::symlink_metadata(path)?;
        if metadata.is_dir() && depth > 0 {
            self.enter(path, depth)?;
        }
        Ok(metadata)
    }
}

impl Iterator for Walk {
    type Item = io::Result<(PathBuf, Metadata)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (path, depth) = self.pending.pop()?;
            match self.visit(&path, depth) {
                Ok(metadata) => return Some(Ok((path, metadata))),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Some(Err(with_path(&path, error))),
            }
        }
    }
}

/// Adds the path of the failing entry to an error's message.
pub(super) fn with_path(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
