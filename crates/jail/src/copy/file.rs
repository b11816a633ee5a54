//! Copies one file exactly: its owner, mode, times, attributes and holes.

use std::{
    ffi::{CStr, CString},
    fs::File,
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::FileExt,
    },
};

use rustix::{
    fs::{
        AtFlags, FallocateFlags, FileType, Gid, Mode, OFlags, SeekFrom, Stat, Timespec, Timestamps,
        Uid, XattrFlags, chmodat, chownat, fallocate, fchmod, fchown, fgetxattr, flistxattr,
        flistxattr_query, fsetxattr, fstat, futimens, ioctl_ficlone, mknodat, openat, readlinkat,
        seek, symlinkat, utimensat,
    },
    io::Errno,
};
use sandgate_jail::ResourceLevel;

const CHUNK_BYTES: u64 = 1 << 20;
/// The kernel's limit on an attribute's value, and on the list of their names.
const ATTRIBUTE_BYTES: usize = 1 << 16;

/// A file of any type but a folder.
pub(super) enum Original {
    Regular(File, Attributes),
    Symlink(CString, Stat),
    Special(Stat),
}

pub(super) struct Attributes {
    status: Stat,
    extended: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Original {
    /// Returns `None` if `name` is no longer the file that `status` describes.
    pub(super) fn open(folder: BorrowedFd, name: &CStr, status: Stat) -> io::Result<Option<Self>> {
        Ok(match FileType::from_raw_mode(status.st_mode) {
            FileType::Directory => None,
            FileType::Symlink => unless_gone(readlinkat(folder, name, Vec::new()))?
                .map(|target| Self::Symlink(target, status)),
            FileType::RegularFile => {
                let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let Some(file) = unless_gone(openat(folder, name, flags, Mode::empty()))? else {
                    return Ok(None);
                };
                let attributes = Attributes::read(file.as_fd())?;
                let opened = &attributes.status;
                (opened.st_ino == status.st_ino
                    && FileType::from_raw_mode(opened.st_mode).is_file())
                .then(|| Self::Regular(file.into(), attributes))
            }
            _ => Some(Self::Special(status)),
        })
    }

    pub(super) fn copy_to(&self, folder: BorrowedFd, name: &CStr) -> io::Result<()> {
        let status = match self {
            Self::Regular(file, attributes) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let copy = File::from(openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?);
                copy_content(file, &copy, &attributes.status)?;
                return attributes.apply(copy.as_fd());
            }
            Self::Symlink(target, status) => symlinkat(target, folder, name).map(|()| status)?,
            Self::Special(status) => {
                let kind = FileType::from_raw_mode(status.st_mode);
                mknodat(folder, name, kind, Mode::empty(), status.st_rdev).map(|()| status)?
            }
        };
        let (user, group) = owner(status);
        chownat(folder, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
        if matches!(self, Self::Special(_)) {
            chmodat(folder, name, Mode::from_raw_mode(status.st_mode), AtFlags::empty())?;
        }
        Ok(utimensat(folder, name, &times(status), AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

impl Attributes {
    pub(super) fn read(file: BorrowedFd) -> io::Result<Self> {
        let mut attributes = Self { status: fstat(file)?, extended: Vec::new() };
        if flistxattr_query(file)? == 0 {
            return Ok(attributes);
        }
        let (mut names, mut value) = (vec![0; ATTRIBUTE_BYTES], vec![0; ATTRIBUTE_BYTES]);
        let length = flistxattr(file, &mut names[..])?;
        // Skip SELinux labels, because the machine's policy labels the copy.
        let wanted = |name: &&[u8]| !name.is_empty() && *name != b"security.selinux";
        for name in names[..length].split(|byte| *byte == 0).filter(wanted) {
            let length = unless_gone(fgetxattr(file, name, &mut value[..]))?;
            attributes.extended.extend(length.map(|length| (name.into(), value[..length].into())));
        }
        Ok(attributes)
    }

    /// The order matters, because a change of owner clears set-id bits and file capabilities.
    pub(super) fn apply(&self, copy: BorrowedFd) -> io::Result<()> {
        let (user, group) = owner(&self.status);
        fchown(copy, user, group)?;
        fchmod(copy, Mode::from_raw_mode(self.status.st_mode))?;
        for (name, value) in &self.extended {
            fsetxattr(copy, &name[..], value, XattrFlags::empty())?;
        }
        Ok(futimens(copy, &times(&self.status))?)
    }
}

/// Gives `None` for the errors that mean that the workload has just removed or replaced something.
pub(super) fn unless_gone<T>(result: Result<T, Errno>) -> io::Result<Option<T>> {
    const GONE: [Errno; 6] =
        [Errno::NOENT, Errno::NOTDIR, Errno::LOOP, Errno::INVAL, Errno::NXIO, Errno::NODATA];
    match result {
        Err(error) if GONE.contains(&error) => Ok(None),
        other => Ok(Some(other?)),
    }
}

fn owner(file: &Stat) -> (Option<Uid>, Option<Gid>) {
    (Some(Uid::from_raw(file.st_uid)), Some(Gid::from_raw(file.st_gid)))
}

fn times(file: &Stat) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: file.st_atime, tv_nsec: file.st_atime_nsec as i64 },
        last_modification: Timespec { tv_sec: file.st_mtime, tv_nsec: file.st_mtime_nsec as i64 },
    }
}

fn copy_content(from: &File, to: &File, status: &Stat) -> io::Result<()> {
    let length = status.st_size as u64;
    // XFS and Btrfs share the blocks and copy nothing.
    if length == 0 || ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    ResourceLevel::require_disk_room(to, status.st_blocks as u64 * 512)?;
    let mut buffer = vec![0; length.min(CHUNK_BYTES) as usize];
    let mut offset = 0;
    while offset < length {
        let Some(data) = unless_gone(seek(from, SeekFrom::Data(offset)))? else {
            return to.set_len(length);
        };
        // The file may grow or shrink meanwhile. The next pass then copies it again.
        let hole = unless_gone(seek(from, SeekFrom::Hole(data)))?.unwrap_or(length).min(length);
        offset = data;
        if hole.saturating_sub(offset) > CHUNK_BYTES {
            // This is only for speed: with large writes, it saves a third of the time that
            // `copy_file_range` takes.
            fallocate(to, FallocateFlags::empty(), offset, hole - offset).ok();
        }
        while offset < hole {
            let read =
                from.read_at(&mut buffer[..(hole - offset).min(CHUNK_BYTES) as usize], offset)?;
            if read == 0 {
                return Ok(());
            }
            to.write_all_at(&buffer[..read], offset)?;
            offset += read as u64;
        }
    }
    Ok(())
}
