//! Walks a folder tree that the workload may be changing at the same time.

use std::{
    fs::{self, Metadata},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use crate::with_path;

/// Yields entries in order of name, each folder before its content. It does not follow links, and
/// skips entries that disappear during the walk.
pub struct Walk {
    /// A stack of paths to visit, each with the number of levels to visit below it.
    pending: Vec<(PathBuf, u32)>,
}

impl Walk {
    pub fn new(folder: &Path, depth: u32) -> io::Result<Self> {
        let mut walk = Self { pending: Vec::new() };
        walk.enter(folder, depth.max(1))?;
        Ok(walk)
    }

    pub fn whole(folder: &Path) -> io::Result<Self> {
        Self::new(folder, u32::MAX)
    }

    /// Leaves out the entries for which `is_skipped` holds, and never opens such a folder.
    pub fn skipping(
        mut self,
        is_skipped: impl Fn(&Path) -> bool,
    ) -> impl Iterator<Item = <Self as Iterator>::Item> {
        std::iter::from_fn(move || self.next_unless(&is_skipped))
    }

    fn next_unless(
        &mut self,
        is_skipped: impl Fn(&Path) -> bool,
    ) -> Option<<Self as Iterator>::Item> {
        loop {
            let (path, depth) = self.pending.pop()?;
            match (!is_skipped(&path)).then(|| self.visit(&path, depth)) {
                Some(Ok(metadata)) => return Some(Ok((path, metadata))),
                Some(Err(error)) if error.kind() != ErrorKind::NotFound => {
                    return Some(Err(with_path(&path, error)));
                }
                _ => {}
            }
        }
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
        self.next_unless(|_| false)
    }
}
