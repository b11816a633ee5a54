//! Measures a sandbox's disk usage. Most machines have no file system quotas, so it adds up the
//! sandbox's files.

use std::{
    collections::HashSet,
    fs::{self, File},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::Path,
};

use rustix::{
    fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, statat, statfs},
    io::Errno,
};
use sandgate_jail::Processes;

/// Every file counts as at least this size, so that a flood of empty files also reaches the limit.
const MIN_FILE_BYTES: u64 = 512;
/// Each level of the walk holds a descriptor. A deeper tree could hide any amount of data, so it
/// counts as `TOO_DEEP_BYTES`.
const MAX_DEPTH: usize = 16_000;
const TOO_DEEP_BYTES: u64 = 1 << 50;

#[derive(Clone, Copy, Default)]
pub(crate) struct DiskUse {
    pub bytes: u64,
    pub files: u64,
}

impl DiskUse {
    fn add(&mut self, blocks: u64) {
        self.bytes += (blocks * 512).max(MIN_FILE_BYTES);
        self.files += 1;
    }
}

/// Counts the overlay's upper layers in `changes`, and the deleted files that are still open.
pub(crate) fn measure(changes: &File, processes: Processes) -> DiskUse {
    let mut used = DiskUse::default();
    if add_tree(changes, &mut used).is_err() {
        used.bytes += TOO_DEEP_BYTES;
    }
    add_deleted_files(processes, &mut used);
    used
}

/// Distinguishes a sandbox's files on disk from files in memory, such as those in `/dev/shm`.
pub(crate) fn is_on_overlay(file: &Path) -> bool {
    statfs(file).is_ok_and(|system| system.f_type == libc::OVERLAYFS_SUPER_MAGIC)
}

/// The workload may change the tree during the walk, so entries that have disappeared are skipped.
fn add_tree(top: &File, used: &mut DiskUse) -> Result<(), Errno> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut open = vec![Dir::new(openat(top.as_fd(), ".", flags, Mode::empty())?)?];
    let mut linked = HashSet::new();
    while let Some(folder) = open.last_mut() {
        let Some(Ok(entry)) = folder.next() else {
            open.pop();
            continue;
        };
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let Ok(stat) = statat(folder.fd()?, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
        let is_folder = FileType::from_raw_mode(stat.st_mode).is_dir();
        if is_folder || stat.st_nlink == 1 || linked.insert(stat.st_ino) {
            used.add(stat.st_blocks as u64);
        }
        if is_folder {
            match openat(folder.fd()?, name, flags, Mode::empty()) {
                Ok(inner) if open.len() < MAX_DEPTH => open.push(Dir::new(inner)?),
                Ok(_) | Err(Errno::MFILE) => return Err(Errno::MFILE),
                Err(_) => {}
            }
        }
    }
    Ok(())
}

fn add_deleted_files(processes: Processes, used: &mut DiskUse) {
    let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let mut seen = HashSet::new();
    for path in processes.iter().flat_map(descriptors).map(|entry| entry.path()) {
        // Check the link's text first, since reading it touches no file system.
        let deleted = fs::read_link(&path)
            .is_ok_and(|target| target.as_os_str().as_encoded_bytes().ends_with(b" (deleted)"));
        if deleted
            && is_on_overlay(&path)
            && let Ok(file) = fs::metadata(&path)
            && file.nlink() == 0
            && seen.insert((file.dev(), file.ino()))
        {
            used.add(file.blocks());
        }
    }
}
