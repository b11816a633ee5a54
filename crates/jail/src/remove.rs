//! Removes a folder tree that a workload created, which may be nested to any depth.

use std::{
    ffi::CStr,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, Dir, Mode, OFlags, chmodat, openat, renameat, unlinkat},
    io::Errno,
    path::Arg,
};

/// Folders deeper than this are moved to the top for a later pass. That bounds the stack depth and
/// the number of open descriptors.
const MAX_DEPTH: usize = 64;

/// A missing tree is not an error.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let removed = chmod_and_open(CWD, path).and_then(|top| {
        let mut remover = Remover { top: top.as_fd(), moved: 0 };
        loop {
            let moved_before = remover.moved;
            remover.empty(top.as_fd(), 0)?;
            if remover.moved == moved_before {
                return unlinkat(CWD, path, AtFlags::REMOVEDIR);
            }
        }
    });
    match removed {
        Err(Errno::NOENT) => Ok(()),
        other => Ok(other?),
    }
}

/// Opens a folder, after resetting its mode in case that denies its owner access.
fn chmod_and_open(parent: BorrowedFd, name: impl Arg + Copy) -> Result<OwnedFd, Errno> {
    chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
    openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

struct Remover<'a> {
    top: BorrowedFd<'a>,
    moved: u64,
}

impl Remover<'_> {
    fn empty(&mut self, folder: BorrowedFd, depth: usize) -> Result<(), Errno> {
        for entry in Dir::read_from(folder)? {
            let entry = entry?;
            let name = entry.file_name();
            if name != c"." && name != c".." {
                match unlinkat(folder, name, AtFlags::empty()) {
                    Err(Errno::ISDIR) => self.remove_folder(folder, name, depth)?,
                    other => other?,
                }
            }
        }
        Ok(())
    }

    fn remove_folder(
        &mut self,
        parent: BorrowedFd,
        name: &CStr,
        depth: usize,
    ) -> Result<(), Errno> {
        let folder = chmod_and_open(parent, name)?;
        if depth == MAX_DEPTH {
            self.moved += 1;
            let inode = rustix::fs::fstat(&folder)?.st_ino;
            return renameat(parent, name, self.top, format!(".deep-{inode}"));
        }
        self.empty(folder.as_fd(), depth + 1)?;
        unlinkat(parent, name, AtFlags::REMOVEDIR)
    }
}
