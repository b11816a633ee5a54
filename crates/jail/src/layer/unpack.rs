//! Unpacks a tar stream into an overlay folder.

use std::{
    cell::Cell,
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{self, BufReader, BufWriter, ErrorKind, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, PermissionsExt, lchown, symlink},
    },
    path::{Component, Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags},
    io::Errno,
};
use sandgate_jail::ResourceLevel;
use tar::{Archive, Entry, EntryType, Header};

use super::{
    OPAQUE_ENTRY, OPAQUE_XATTR, PAX_XATTR_PREFIX, WHITEOUT_PREFIX, confine_to, is_portable,
    with_path,
};

/// The size charged for each entry beyond its content, so that a flood of empty files also reaches
/// the limit.
const BLOCK: u64 = 4096;
/// The size limit for one entry's name and attributes, which are held in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 1 << 16;

/// Unpacks standard input into a new `folder`, and prints its size on disk. As soon as the size
/// would exceed `limit`, it stops and prints that larger size.
pub(crate) fn unpack(folder: &Path, limit: u64) -> io::Result<()> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    fs::create_dir(folder).map_err(with_path(folder))?;
    confine_to(folder)?;
    let top = File::open("/")?;

    let header_bytes_left = Cell::new(MAX_HEADER_BYTES);
    let input = BufReader::with_capacity(BUFFER_BYTES, io::stdin().lock());
    let mut archive = Archive::new(LimitedReader { input, remaining: &header_bytes_left });
    let mut tree = Tree::default();
    let mut size = 0u64;
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = absolute(&entry.path()?);
        let new_folders = path.ancestors().skip(1).take_while(|above| !above.exists()).count();
        size = size.saturating_add(entry.size()).saturating_add(BLOCK * (1 + new_folders as u64));
        if size > limit {
            return writeln!(io::stdout(), "{size}");
        }
        ResourceLevel::require_disk_room(&top, entry.size())?;
        header_bytes_left.set(u64::MAX);
        tree.add(&mut entry, &path, new_folders > 0).map_err(with_path(&path))?;
        io::copy(&mut entry, &mut io::sink())?;
        header_bytes_left.set(MAX_HEADER_BYTES);
    }
    tree.leave_folders_outside(Path::new(""))?;
    // Read the padding after the last entry too. The layer's digest covers it, so the sender must
    // be able to write it all.
    io::copy(&mut archive.into_inner().input, &mut io::sink())?;
    // A layer is never verified again, so it must not be partly written after a power cut.
    rustix::fs::syncfs(top)?;
    writeln!(io::stdout(), "{size}")
}

struct LimitedReader<'a, R> {
    input: R,
    remaining: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        let left = self.remaining.get().checked_sub(count as u64).ok_or_else(|| {
            io::Error::other("an entry's name and attributes take more than 1 MiB")
        })?;
        self.remaining.set(left);
        Ok(count)
    }
}

#[derive(Default)]
struct Tree {
    /// The folders being filled, outermost first, with the times to give them once they are full.
    open_folders: Vec<(PathBuf, u64)>,
}

impl Tree {
    fn add(
        &mut self,
        entry: &mut Entry<impl Read>,
        path: &Path,
        lacks_parent: bool,
    ) -> io::Result<()> {
        let kind = entry.header().entry_type();
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok(());
        };
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        self.leave_folders_outside(parent)?;
        if lacks_parent {
            fs::create_dir_all(parent)?;
        }
        if name == OPAQUE_ENTRY {
            return make_opaque(parent);
        }
        if let Some(deleted) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX.as_bytes()) {
            return white_out(&parent.join(OsStr::from_bytes(deleted)));
        }

        let replaced = fs::symlink_metadata(path).ok().map(|old| old.file_type());
        match replaced {
            Some(old) if old.is_dir() && kind.is_dir() => {}
            Some(old) if old.is_dir() => fs::remove_dir_all(path)?,
            Some(_) => fs::remove_file(path)?,
            None => {}
        }
        match kind {
            EntryType::Directory if replaced.is_some_and(|old| old.is_dir()) => {}
            EntryType::Directory => {
                fs::create_dir(path)?;
                if replaced.is_some_and(|old| old.is_char_device()) {
                    make_opaque(path)?;
                }
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let mut file = BufWriter::with_capacity(BUFFER_BYTES, File::create_new(path)?);
                if io::copy(entry, &mut file)? < entry.size() {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                file.flush()?;
            }
            EntryType::Symlink => symlink(link_target(entry)?, path)?,
            EntryType::Link => return fs::hard_link(absolute(&link_target(entry)?), path),
            EntryType::Fifo => rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?,
            // A sandbox gets its devices from the runtime.
            EntryType::Char | EntryType::Block => return Ok(()),
            other => return Err(io::Error::other(format!("unknown entry type {other:?}"))),
        }

        // The order matters, because a change of owner clears set-id bits and capabilities.
        set_owner_and_mode(entry.header(), path)?;
        set_xattrs(entry, path)?;
        let modified = entry.header().mtime().unwrap_or(0);
        if kind.is_dir() {
            self.open_folders.push((path.to_owned(), modified));
            return Ok(());
        }
        set_modified(path, modified)
    }

    fn leave_folders_outside(&mut self, current: &Path) -> io::Result<()> {
        while let Some((folder, modified)) =
            self.open_folders.pop_if(|(folder, _)| !current.starts_with(folder))
        {
            set_modified(&folder, modified)?;
        }
        Ok(())
    }
}

/// Resolves a name against the root. As in the kernel, `..` at the root stays at the root.
fn absolute(name: &Path) -> PathBuf {
    let mut path = PathBuf::from("/");
    for component in name.components() {
        match component {
            Component::Normal(part) => path.push(part),
            Component::ParentDir => drop(path.pop()),
            _ => {}
        }
    }
    path
}

fn link_target(entry: &Entry<impl Read>) -> io::Result<PathBuf> {
    let target = entry.link_name()?.ok_or_else(|| io::Error::other("the link has no target"))?;
    Ok(target.into_owned())
}

/// A whiteout hides an entry in the layers below, never an entry in its own layer.
fn white_out(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(own) if own.is_dir() => make_opaque(path),
        Ok(_) => Ok(()),
        Err(_) => Ok(rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0)?),
    }
}

fn make_opaque(folder: &Path) -> io::Result<()> {
    Ok(rustix::fs::setxattr(folder, OPAQUE_XATTR, b"y", XattrFlags::empty())?)
}

fn set_owner_and_mode(header: &Header, path: &Path) -> io::Result<()> {
    let mut mode = header.mode()? & 0o7777;
    let id = |field: io::Result<u64>| u32::try_from(field.unwrap_or(0)).unwrap_or(u32::MAX - 1);
    let (user, group) = (id(header.uid()), id(header.gid()));
    for (user, group, set_id_bit) in [(Some(user), None, 0o4000), (None, Some(group), 0o2000)] {
        match lchown(path, user, group) {
            // The namespace lacks this id, so root remains the owner. Clear the set-id bit, or the
            // file would run as root.
            Err(error) if error.kind() == ErrorKind::InvalidInput => mode &= !set_id_bit,
            other => other?,
        }
    }
    if header.entry_type().is_symlink() {
        return Ok(());
    }
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn set_xattrs(entry: &mut Entry<impl Read>, path: &Path) -> io::Result<()> {
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        let name = record.key().ok().and_then(|key| key.strip_prefix(PAX_XATTR_PREFIX));
        let Some(name) = name.filter(|name| is_portable(name)) else { continue };
        match rustix::fs::lsetxattr(path, name, record.value_bytes(), XattrFlags::empty()) {
            // This kind of file cannot have the attribute, or it names an id that the namespace
            // lacks.
            Err(Errno::NOTSUP | Errno::PERM | Errno::INVAL) => {}
            other => other?,
        }
    }
    Ok(())
}

fn set_modified(path: &Path, seconds: u64) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds as i64, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
