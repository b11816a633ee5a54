//! Visits all that is inside a folder, while the workload may be changing it.

use std::{
    fs::{self, Metadata},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

/// Goes by name, each folder before its content. It follows no link, and skips what vanishes on the way.
pub(super) struct Walk {
    /// With how many levels below each are wanted. The next to visit is last.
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
                Err(error) => return Some(Err(at(&path, error))),
            }
        }
    }
}

/// Says which of a folder's many entries an error is about.
pub(super) fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
