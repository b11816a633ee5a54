//! The names that an image has. A sandbox's files are compared with them to find what it deleted.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::Metadata,
    io::{self, BufRead, Read},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use tar::EntryType;

use crate::{
    error::invalid,
    layer::{OPAQUE_ENTRY, deleted_by},
    read_entries, relative,
};

/// What each name is taken to cost in memory beyond its own bytes.
const ENTRY_BYTES: usize = 64;
/// Enough for about two million names.
const MAX_BYTES: usize = 256 << 20;

/// A path with NUL in place of each slash, so that a folder's content sorts directly after the folder.
type Key = Vec<u8>;

/// Enough of an entry's metadata to notice that another has taken its place.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stamp {
    Folder,
    File {
        size: u64,
        modified: u64,
    },
    /// A link of either kind, or a pipe.
    Other,
}

/// One layer's names.
#[derive(Default)]
pub struct LayerIndex {
    /// Paths whose content in the lower layers is hidden, and whether the path itself is deleted too.
    hidden: Vec<(Key, bool)>,
    entries: Vec<(Key, Stamp)>,
    bytes: usize,
}

/// The names of a stack of layers.
#[derive(Default)]
pub struct Listing {
    entries: BTreeMap<Key, Stamp>,
    bytes: usize,
}

impl LayerIndex {
    /// Reads an uncompressed layer to its end.
    pub fn read(layer: impl Read) -> io::Result<Self> {
        let mut index = Self::default();
        read_entries(layer, |entry| {
            let path = relative(&entry.path()?);
            let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
                return Ok(());
            };
            index.bytes = within_limit(index.bytes + path.as_os_str().len() + ENTRY_BYTES)?;
            let stamp = match (entry.header().entry_type(), deleted_by(name)) {
                (_, Some(deleted)) => {
                    index.hidden.push(match name == OPAQUE_ENTRY {
                        true => (key(parent), false),
                        false => (key(&parent.join(deleted)), true),
                    });
                    return Ok(());
                }
                (EntryType::Char | EntryType::Block, _) => return Ok(()),
                (EntryType::Directory, _) => Stamp::Folder,
                (EntryType::Regular, _) => Stamp::File {
                    size: entry.size(),
                    modified: entry.header().mtime().unwrap_or(0),
                },
                _ => Stamp::Other,
            };
            index.entries.push((key(&path), stamp));
            Ok(())
        })?;
        Ok(index)
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Listing {
    /// Puts a layer on top.
    pub fn apply(&mut self, layer: &LayerIndex) -> io::Result<()> {
        for (path, is_deleted) in &layer.hidden {
            self.remove_below(path);
            if *is_deleted {
                self.entries.remove(path);
            }
        }
        for (path, stamp) in &layer.entries {
            if self.insert(path, *stamp)? == Some(Stamp::Folder) && *stamp != Stamp::Folder {
                self.remove_below(path);
            }
            // An archive need not list a file's parents.
            let mut parent = &path[..];
            while let Some(end) = parent.iter().rposition(|byte| *byte == 0)
                && !self.entries.contains_key(&parent[..end])
            {
                parent = &parent[..end];
                self.insert(parent, Stamp::Folder)?;
            }
        }
        Ok(())
    }

    /// Writes `STAMP PATH` and a NUL for each name, in the order of a walk.
    pub fn encode(&self) -> Vec<u8> {
        let mut text = Vec::new();
        for (key, stamp) in &self.entries {
            match stamp {
                Stamp::Folder => text.extend(b"d "),
                Stamp::File { size, modified } => {
                    text.extend(format!("{size},{modified} ").bytes())
                }
                Stamp::Other => text.extend(b"o "),
            }
            text.extend(key.iter().map(|&byte| if byte == 0 { b'/' } else { byte }).chain([0]));
        }
        text
    }

    pub(crate) fn decode(text: impl BufRead) -> impl Iterator<Item = io::Result<(PathBuf, Stamp)>> {
        let parse = |record: &[u8]| {
            let (stamp, path) = record.split_at(record.iter().position(|byte| *byte == b' ')?);
            let stamp = match str::from_utf8(stamp).ok()? {
                "d" => Stamp::Folder,
                "o" => Stamp::Other,
                file => {
                    let (size, modified) = file.split_once(',')?;
                    Stamp::File { size: size.parse().ok()?, modified: modified.parse().ok()? }
                }
            };
            Some((OsStr::from_bytes(&path[1..]).into(), stamp))
        };
        text.split(0).map(move |record| parse(&record?).ok_or_else(|| invalid("a bad listing")))
    }

    fn insert(&mut self, path: &[u8], stamp: Stamp) -> io::Result<Option<Stamp>> {
        self.bytes = within_limit(self.bytes + path.len() + ENTRY_BYTES)?;
        Ok(self.entries.insert(path.into(), stamp))
    }

    fn remove_below(&mut self, folder: &[u8]) {
        if folder.is_empty() {
            return self.entries.clear();
        }
        let below = [folder, &[0]].concat()..[folder, &[1]].concat();
        self.entries.extract_if(below, |_, _| true).for_each(drop);
    }
}

impl Stamp {
    pub(crate) fn matches(self, file: &Metadata) -> bool {
        match self {
            Self::Folder => file.is_dir(),
            Self::File { size, modified } => {
                file.is_file() && (size, modified) == (file.len(), file.mtime().max(0) as u64)
            }
            Self::Other => !file.is_dir(),
        }
    }
}

fn key(path: &Path) -> Key {
    path.as_os_str().as_bytes().iter().map(|&byte| if byte == b'/' { 0 } else { byte }).collect()
}

fn within_limit(bytes: usize) -> io::Result<usize> {
    let too_many = || invalid("it has too many files: their names take more than 256 MiB");
    (bytes <= MAX_BYTES).then_some(bytes).ok_or_else(too_many)
}
