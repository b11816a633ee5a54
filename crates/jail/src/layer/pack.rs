//! Packs an overlay folder into a tar stream. The same folder always gives the same bytes.

use std::{
    collections::{HashMap, hash_map::Entry},
    ffi::OsString,
    fs::{self, File, Metadata},
    io::{self, BufWriter, Read, Write},
    os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use tar::{Builder, EntryType, Header};

use super::{
    OPAQUE_ENTRY, OPAQUE_XATTR, PAX_XATTR_PREFIX, WHITEOUT_PREFIX, confine_to, is_portable,
    with_path,
};

/// The kernel's limit for one attribute, and for the list of their names.
const MAX_XATTR_BYTES: usize = 1 << 16;

/// Writes the working folder to standard output, without the paths in `left_out`, which are relative to it.
pub(crate) fn pack(left_out: &[PathBuf]) -> io::Result<()> {
    confine_to(Path::new("."))?;
    // Bypass `Stdout`, which would flush at every newline.
    let output = File::from(rustix::io::dup(io::stdout())?);
    let mut packer = Packer {
        tar: Builder::new(BufWriter::with_capacity(1 << 16, output)),
        first_names: HashMap::new(),
        pending: Vec::new(),
        buffer: vec![0; MAX_XATTR_BYTES],
    };
    packer.queue_children(Path::new(""))?;
    while let Some(path) = packer.pending.pop() {
        if !left_out.contains(&path) {
            packer.add(&path).map_err(with_path(&path))?;
        }
    }
    packer.tar.into_inner()?.flush()
}

struct Packer {
    tar: Builder<BufWriter<File>>,
    /// The first path of each file that has several hard links, by inode.
    first_names: HashMap<u64, PathBuf>,
    pending: Vec<PathBuf>,
    buffer: Vec<u8>,
}

impl Packer {
    fn queue_children(&mut self, folder: &Path) -> io::Result<()> {
        let start = self.pending.len();
        for child in fs::read_dir(Path::new("/").join(folder))? {
            self.pending.push(folder.join(child?.file_name()));
        }
        self.pending[start..].sort_unstable_by(|a, b| b.cmp(a));
        Ok(())
    }

    fn add(&mut self, path: &Path) -> io::Result<()> {
        let metadata = fs::symlink_metadata(path)?;
        let kind = metadata.file_type();
        if kind.is_char_device() && metadata.rdev() == 0 {
            let mut name = OsString::from(WHITEOUT_PREFIX);
            name.extend(path.file_name());
            return self.add_marker(&path.with_file_name(name));
        }
        if kind.is_socket() || kind.is_char_device() || kind.is_block_device() {
            return Ok(());
        }
        if !kind.is_dir() && metadata.nlink() > 1 {
            match self.first_names.entry(metadata.ino()) {
                Entry::Occupied(first) => {
                    let mut header = header(EntryType::Link, &metadata);
                    return self.tar.append_link(&mut header, path, first.get());
                }
                Entry::Vacant(slot) => drop(slot.insert(path.to_owned())),
            }
        }

        let opaque = self.add_xattrs(path)?;
        if kind.is_dir() {
            self.tar.append_data(
                &mut header(EntryType::Directory, &metadata),
                path,
                io::empty(),
            )?;
            if opaque {
                self.add_marker(&path.join(OPAQUE_ENTRY))?;
            }
            self.queue_children(path)
        } else if kind.is_symlink() {
            let mut header = header(EntryType::Symlink, &metadata);
            self.tar.append_link(&mut header, path, fs::read_link(path)?)
        } else if kind.is_fifo() {
            self.tar.append_data(&mut header(EntryType::Fifo, &metadata), path, io::empty())
        } else {
            let mut header = header(EntryType::Regular, &metadata);
            header.set_size(metadata.len());
            // Pad or cut the content to the length in the header, in case the file changes
            // meanwhile.
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
            self.tar.append_data(&mut header, path, file.chain(io::repeat(0)).take(metadata.len()))
        }
    }

    fn add_marker(&mut self, path: &Path) -> io::Result<()> {
        self.tar.append_data(&mut blank_header(EntryType::Regular), path, io::empty())
    }

    /// Returns whether one of the attributes marks `path` as an opaque folder.
    fn add_xattrs(&mut self, path: &Path) -> io::Result<bool> {
        let length = rustix::fs::llistxattr(path, &mut self.buffer[..])?;
        let names = String::from_utf8_lossy(&self.buffer[..length]).into_owned();
        let mut records = Vec::new();
        let mut opaque = false;
        for name in names.split('\0').filter(|name| is_portable(name) || *name == OPAQUE_XATTR) {
            let length = rustix::fs::lgetxattr(path, name, &mut self.buffer[..])?;
            let value = &self.buffer[..length];
            if name == OPAQUE_XATTR {
                opaque = value == b"y";
            } else {
                records.push((format!("{PAX_XATTR_PREFIX}{name}"), value.to_vec()));
            }
        }
        if !records.is_empty() {
            self.tar.append_pax_extensions(records.iter().map(|(k, v)| (&k[..], &v[..])))?;
        }
        Ok(opaque)
    }
}

fn blank_header(kind: EntryType) -> Header {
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
