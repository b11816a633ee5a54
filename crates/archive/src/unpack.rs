//! Creates an archive's entries in a folder, with their owners, modes and attributes.
//!
//! It follows the links that it finds there, so the process must already be confined to what the
//! archive's author may write.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, ErrorKind, Read, Write},
    os::unix::fs::{FileTypeExt, PermissionsExt, lchown, symlink},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags},
    io::Errno,
};
use tar::{Entry, EntryType, Header};

use crate::{
    layer::{OPAQUE_ENTRY, OPAQUE_XATTR, PAX_XATTR_PREFIX, deleted_by, is_portable},
    relative, with_path,
};

const BUFFER_BYTES: usize = 1 << 16;

#[derive(Default)]
pub struct Unpacker {
    /// Whether to turn whiteouts into an overlay's. Otherwise they are ordinary files.
    pub is_layer: bool,
    /// The user and group for all entries, instead of their own.
    pub owner: Option<(u32, u32)>,
    /// The mode for all entries, instead of their own.
    pub mode: Option<u32>,
    folder: PathBuf,
    /// The folders being filled, outermost first, with the times to give them once they are full.
    open_folders: Vec<(PathBuf, u64)>,
}

impl Unpacker {
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), ..Self::default() }
    }

    /// Creates the entry as `name`, in place of whatever is there. Two folders are merged. Returns how
    /// many of its parents had to be created too.
    pub fn add(&mut self, entry: &mut Entry<impl Read>, name: &Path) -> io::Result<usize> {
        let name = relative(name);
        let Some(parent) = name.parent().map(|parent| self.folder.join(parent)) else {
            return Ok(0);
        };
        let path = self.folder.join(name);
        self.leave_folders_outside(&parent)?;
        // An open folder is known to exist, which saves a system call for most entries.
        let missing = match self.open_folders.last() {
            Some((open, _)) if *open == parent => 0,
            _ => parent.ancestors().take_while(|above| !above.exists()).count(),
        };
        let made = if missing > 0 { fs::create_dir_all(parent) } else { Ok(()) };
        made.and_then(|()| self.create(entry, &path)).map_err(|error| with_path(&path, error))?;
        Ok(missing)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.leave_folders_outside(Path::new(""))
    }

    fn create(&mut self, entry: &mut Entry<impl Read>, path: &Path) -> io::Result<()> {
        let kind = entry.header().entry_type();
        if self.is_layer && path.ends_with(OPAQUE_ENTRY) {
            return make_opaque(&path.with_file_name(""));
        }
        if let Some(deleted) = path.file_name().and_then(deleted_by).filter(|_| self.is_layer) {
            return white_out(&path.with_file_name(deleted));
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
                if self.is_layer && replaced.is_some_and(|old| old.is_char_device()) {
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
            EntryType::Link => {
                return fs::hard_link(self.folder.join(relative(&link_target(entry)?)), path);
            }
            EntryType::Fifo => rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?,
            // A sandbox gets its devices from the runtime.
            EntryType::Char | EntryType::Block => return Ok(()),
            other => return Err(io::Error::other(format!("unknown entry type {other:?}"))),
        }

        // The order matters, because a change of owner clears set-id bits and capabilities.
        self.set_owner_and_mode(entry.header(), path)?;
        set_xattrs(entry, path)?;
        let modified = entry.header().mtime().unwrap_or(0);
        if kind.is_dir() {
            self.open_folders.push((path.to_owned(), modified));
            return Ok(());
        }
        set_modified(path, modified)
    }

    fn set_owner_and_mode(&self, header: &Header, path: &Path) -> io::Result<()> {
        let mut mode = self.mode.map_or_else(|| header.mode(), Ok)? & 0o7777;
        let id = |field: io::Result<u64>| u32::try_from(field.unwrap_or(0)).unwrap_or(u32::MAX - 1);
        let (user, group) = self.owner.unwrap_or_else(|| (id(header.uid()), id(header.gid())));
        if lchown(path, Some(user), Some(group)).is_err() {
            for (user, group, set_id_bit) in
                [(Some(user), None, 0o4000), (None, Some(group), 0o2000)]
            {
                match lchown(path, user, group) {
                    // The namespace lacks this id, so root remains the owner. Clear the set-id bit, or
                    // the file would run as root.
                    Err(error) if error.kind() == ErrorKind::InvalidInput => mode &= !set_id_bit,
                    other => other?,
                }
            }
        }
        if header.entry_type().is_symlink() {
            return Ok(());
        }
        fs::set_permissions(path, Permissions::from_mode(mode))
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
