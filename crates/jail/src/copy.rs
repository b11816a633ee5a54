//! Copies an overlay's upper layer exactly: owners, modes, times, links, holes, and the devices and
//! attributes that mark deleted files. Nothing may write to the layer during the copy.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::{self, File, Metadata},
    io,
    num::NonZero,
    os::unix::fs::{FileExt, MetadataExt, lchown, symlink},
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use anyhow::{Context, Result};
use rustix::{
    fs::{
        AtFlags, CWD, FallocateFlags, FileType, Mode, SeekFrom, Timespec, Timestamps, XattrFlags,
        fallocate, ioctl_ficlone, lgetxattr, llistxattr, llistxattr_query, lsetxattr, mknodat,
        seek, utimensat,
    },
    io::Errno,
};
use sandgate_jail::ResourceLevel;

const MAX_THREADS: usize = 8;
const CHUNK_BYTES: u64 = 1 << 20;
/// The kernel's limit on an attribute's value, and on the list of their names.
const ATTRIBUTE_BYTES: usize = 1 << 16;

/// Copies what `from` holds into the empty folder `to`.
pub(crate) fn tree(from: &Path, to: &Path) -> Result<()> {
    let copier = Copier { from, to };
    let Listing { folders, files, links } = copier.make_folders()?;
    in_parallel(&files, |(path, metadata)| {
        copier.file(path, metadata).with_context(|| error_context(path))
    })?;
    for (original, link) in links {
        fs::hard_link(to.join(original), to.join(&link)).with_context(|| error_context(&link))?;
    }
    // Do this last, because filling a folder changes its modification time.
    in_parallel(&folders, |(path, metadata)| {
        copier.copy_metadata(path, metadata).with_context(|| error_context(path))
    })
}

/// Returns an error message that names a file by its path in the sandbox, without the index of its
/// mount.
fn error_context(path: &Path) -> String {
    let inner: PathBuf = path.components().skip(1).collect();
    format!("cannot copy {:.200}", inner.to_string_lossy())
}

fn in_parallel<T: Sync>(items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let drain = || {
        std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed))).try_for_each(&work)
    };
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
    thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(drain)).collect();
        drain()?;
        helpers.into_iter().try_for_each(|helper| helper.join().expect("a panic aborts"))
    })
}

#[derive(Default)]
struct Listing {
    folders: Vec<(PathBuf, Metadata)>,
    files: Vec<(PathBuf, Metadata)>,
    /// Hard links, each as the file's first path and an additional path.
    links: Vec<(PathBuf, PathBuf)>,
}

struct Copier<'a> {
    from: &'a Path,
    to: &'a Path,
}

impl Copier<'_> {
    fn make_folders(&self) -> Result<Listing> {
        let mut listing = Listing::default();
        let mut first_names = HashMap::<u64, PathBuf>::new();
        let mut unread = vec![PathBuf::new()];
        while let Some(folder) = unread.pop() {
            for entry in
                fs::read_dir(self.from.join(&folder)).with_context(|| error_context(&folder))?
            {
                let entry = entry?;
                let (path, metadata) = (folder.join(entry.file_name()), entry.metadata()?);
                if metadata.is_dir() {
                    fs::create_dir(self.to.join(&path)).with_context(|| error_context(&path))?;
                    unread.push(path.clone());
                    listing.folders.push((path, metadata));
                    continue;
                }
                if metadata.nlink() > 1 {
                    match first_names.entry(metadata.ino()) {
                        Entry::Occupied(first) => {
                            listing.links.push((first.get().clone(), path));
                            continue;
                        }
                        Entry::Vacant(first) => first.insert(path.clone()),
                    };
                }
                listing.files.push((path, metadata));
            }
        }
        Ok(listing)
    }

    fn file(&self, path: &Path, metadata: &Metadata) -> io::Result<()> {
        let (from, to) = (self.from.join(path), self.to.join(path));
        match FileType::from_raw_mode(metadata.mode()) {
            FileType::RegularFile => {
                copy_content(&File::open(from)?, &File::create_new(to)?, metadata)?
            }
            FileType::Symlink => symlink(fs::read_link(from)?, to)?,
            special => mknodat(CWD, to, special, Mode::empty(), metadata.rdev())?,
        }
        self.copy_metadata(path, metadata)
    }

    /// The order matters, because a change of owner clears set-id bits and file capabilities.
    fn copy_metadata(&self, path: &Path, metadata: &Metadata) -> io::Result<()> {
        let to = self.to.join(path);
        lchown(&to, Some(metadata.uid()), Some(metadata.gid()))?;
        if !metadata.is_symlink() {
            fs::set_permissions(&to, metadata.permissions())?;
            copy_xattrs(&self.from.join(path), &to)?;
        }
        let times = Timestamps {
            last_access: Timespec { tv_sec: metadata.atime(), tv_nsec: metadata.atime_nsec() },
            last_modification: Timespec {
                tv_sec: metadata.mtime(),
                tv_nsec: metadata.mtime_nsec(),
            },
        };
        Ok(utimensat(CWD, to, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

fn copy_content(from: &File, to: &File, metadata: &Metadata) -> io::Result<()> {
    let length = metadata.len();
    // XFS and Btrfs share the blocks and copy nothing.
    if length == 0 || ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    ResourceLevel::require_disk_room(to, metadata.blocks() * 512)?;
    let mut buffer = vec![0; length.min(CHUNK_BYTES) as usize];
    let mut offset = 0;
    while offset < length {
        offset = match seek(from, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return to.set_len(length),
            data => data?,
        };
        let hole = seek(from, SeekFrom::Hole(offset))?;
        if hole - offset > CHUNK_BYTES {
            // This is only for speed: with large writes, it saves a third of the time that
            // `copy_file_range` takes.
            fallocate(to, FallocateFlags::empty(), offset, hole - offset).ok();
        }
        while offset < hole {
            let chunk = &mut buffer[..(hole - offset).min(CHUNK_BYTES) as usize];
            from.read_exact_at(chunk, offset)?;
            to.write_all_at(chunk, offset)?;
            offset += chunk.len() as u64;
        }
    }
    Ok(())
}

fn copy_xattrs(from: &Path, to: &Path) -> io::Result<()> {
    let mut names = vec![0; llistxattr_query(from)?];
    if names.is_empty() {
        return Ok(());
    }
    let length = llistxattr(from, &mut names[..])?;
    let mut value = vec![0; ATTRIBUTE_BYTES];
    // Skip SELinux labels, because the machine's policy labels the copy.
    let wanted = |name: &&[u8]| !name.is_empty() && *name != b"security.selinux";
    for name in names[..length].split(|byte| *byte == 0).filter(wanted) {
        let length = lgetxattr(from, name, &mut value[..])?;
        lsetxattr(to, name, &value[..length], XattrFlags::empty())?;
    }
    Ok(())
}
