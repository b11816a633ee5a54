//! Writes files into an archive, with their owners, modes, attributes and hard links. The same
//! files always give the same bytes.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use rustix::io::Errno;
use tar::{Builder, EntryType, Header};

use crate::{
    Walk,
    error::invalid,
    layer::{
        OPAQUE_ENTRY, OPAQUE_XATTR, PAX_XATTR_PREFIX, WHITEOUT_PREFIX, deleted_by, is_portable,
    },
    with_path,
};

/// The kernel's limit for one attribute, and for the list of their names.
const MAX_XATTR_BYTES: usize = 1 << 16;

pub struct Packer<W: Write> {
    tar: Builder<W>,
    /// The first name of each file that has several hard links, by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
}

impl<W: Write> Packer<W> {
    pub fn new(output: W) -> Self {
        let buffer = vec![0; MAX_XATTR_BYTES];
        Self { tar: Builder::new(output), first_names: HashMap::new(), buffer }
    }

    pub fn finish(self) -> io::Result<()> {
        self.tar.into_inner()?.flush()
    }

    /// Adds the file at `path` as `name`. Sockets and devices are left out, and so is a file that has
    /// just been removed.
    pub fn add(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        match self.try_to_add(path, name, metadata) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(with_path(path, error)),
            _ => Ok(()),
        }
    }

    /// Adds a file that is only in memory.
    pub fn add_text(&mut self, name: &Path, text: &[u8]) -> io::Result<()> {
        let mut header = blank_header(EntryType::Regular);
        header.set_size(text.len() as u64);
        append(&mut self.tar, header, name, None, text)
    }

    /// Adds an overlay's folder as a layer, without the names in `left_out`.
    pub fn add_overlay(&mut self, folder: &Path, left_out: &[PathBuf]) -> io::Result<()> {
        let is_left_out =
            |path: &Path| left_out.iter().any(|it| path.strip_prefix(folder) == Ok(it));
        for found in Walk::whole(folder)?.skipping(is_left_out) {
            let (path, metadata) = found?;
            let name = path.strip_prefix(folder).map_err(io::Error::other)?;
            if metadata.file_type().is_char_device() && metadata.rdev() == 0 {
                self.add_whiteout(name)?;
            } else {
                self.add_to_layer(&path, name, &metadata)?;
                if metadata.is_dir() && self.is_opaque(&path) {
                    self.add_text(&name.join(OPAQUE_ENTRY), &[])?;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn add_to_layer(
        &mut self,
        path: &Path,
        name: &Path,
        metadata: &Metadata,
    ) -> io::Result<()> {
        if name.file_name().and_then(deleted_by).is_some() {
            let cause = "an image cannot hold a name that begins with `.wh.`";
            return Err(with_path(path, invalid(cause)));
        }
        self.add(path, name, metadata)
    }

    pub(crate) fn add_whiteout(&mut self, name: &Path) -> io::Result<()> {
        let mut whiteout = OsString::from(WHITEOUT_PREFIX);
        whiteout.extend(name.file_name());
        self.add_text(&name.with_file_name(whiteout), &[])
    }

    /// Nothing is written until everything that can be missing has been read or opened.
    fn try_to_add(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let kind = match metadata.file_type() {
            kind if kind.is_dir() => EntryType::Directory,
            kind if kind.is_file() => EntryType::Regular,
            kind if kind.is_symlink() => EntryType::Symlink,
            kind if kind.is_fifo() => EntryType::Fifo,
            _ => return Ok(()),
        };
        let inode =
            (!kind.is_dir() && metadata.nlink() > 1).then(|| (metadata.dev(), metadata.ino()));
        if let Some(first) = inode.and_then(|inode| self.first_names.get(&inode)) {
            let header = header(EntryType::Link, metadata);
            return append(&mut self.tar, header, name, Some(first), io::empty());
        }
        let link = kind.is_symlink().then(|| fs::read_link(path)).transpose()?;
        let open = || File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let file = kind.is_file().then(open).transpose()?;
        self.add_xattrs(path)?;
        self.first_names.extend(inode.map(|inode| (inode, name.to_owned())));

        let mut header = header(kind, metadata);
        let Some(file) = file else {
            return append(&mut self.tar, header, name, link.as_deref(), io::empty());
        };
        header.set_size(metadata.len());
        // Pad or cut the content to the length in the header, in case the file changes meanwhile.
        append(&mut self.tar, header, name, None, file.chain(io::repeat(0)).take(metadata.len()))
    }

    fn add_xattrs(&mut self, path: &Path) -> io::Result<()> {
        let length = match rustix::fs::llistxattr(path, &mut self.buffer[..]) {
            Err(Errno::NOTSUP) => 0,
            listed => listed?,
        };
        let names = String::from_utf8_lossy(&self.buffer[..length]).into_owned();
        let mut records = Vec::new();
        for name in names.split('\0').filter(|name| is_portable(name)) {
            let length = rustix::fs::lgetxattr(path, name, &mut self.buffer[..])?;
            records.push((format!("{PAX_XATTR_PREFIX}{name}"), self.buffer[..length].to_vec()));
        }
        if !records.is_empty() {
            self.tar.append_pax_extensions(records.iter().map(|(k, v)| (&k[..], &v[..])))?;
        }
        Ok(())
    }

    fn is_opaque(&mut self, folder: &Path) -> bool {
        let read = rustix::fs::lgetxattr(folder, OPAQUE_XATTR, &mut self.buffer[..]);
        read.is_ok_and(|length| self.buffer[..length] == *b"y")
    }
}

/// Appends an entry. A link's target is kept byte for byte, which the library's own method does not do.
pub fn append(
    tar: &mut Builder<impl Write>,
    mut header: Header,
    name: &Path,
    link: Option<&Path>,
    content: impl Read,
) -> io::Result<()> {
    if let Some(target) = link.map(|link| link.as_os_str().as_bytes())
        && header.set_link_name_literal(target).is_err()
    {
        let mut long = blank_header(EntryType::GNULongLink);
        long.set_size(target.len() as u64 + 1);
        tar.append_data(&mut long, "@LongLink", target.chain(&b"\0"[..]))?;
    }
    tar.append_data(&mut header, name, content)
}

/// The header of an empty entry that belongs to root.
pub fn blank_header(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn header(kind: EntryType, metadata: &Metadata) -> Header {
    let mut header = blank_header(kind);
    header.set_mode(metadata.mode() & 0o7777);
    header.set_uid(metadata.uid().into());
    header.set_gid(metadata.gid().into());
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    header
}
