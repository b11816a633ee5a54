//! The files that a build may copy. Their content is kept in one unnamed temporary file, so nothing
//! of a context is left if the gateway dies, and none of its names is ever a path on this machine.

use std::{
    collections::{BTreeMap, VecDeque},
    ffi::OsString,
    fs::File,
    io::{self, BufWriter, Read, Write},
    ops::Bound,
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
};

use sandgate_archive::{decompressed, invalid, read_entries, relative, with_path};
use sandgate_model::ByteSize;
use sha2::{Digest, Sha256};
use tar::EntryType;

use crate::{Checked, Glob, Ignore, budget::Budget};

/// Limits the memory that the names take, to about a million entries.
const MAX_INDEX_BYTES: usize = 256 << 20;
const INDEX_BYTES_PER_ENTRY: usize = 200;
const MAX_TEXT_BYTES: u64 = 1 << 20;
const MAX_LINKS: usize = 255;

pub struct Context {
    spool: File,
    used: u64,
    limit: ByteSize,
    index_bytes: usize,
    pub(crate) entries: BTreeMap<PathBuf, Node>,
    /// What `ADD` has fetched, by URL.
    pub(crate) downloads: BTreeMap<String, Node>,
}

#[derive(Clone)]
pub(crate) struct Node {
    pub kind: Kind,
    pub mode: u32,
    pub modified: u64,
}

#[derive(Clone)]
pub(crate) enum Kind {
    Folder,
    File(Content),
    Symlink(PathBuf),
    Pipe,
}

/// A part of the temporary file.
#[derive(Clone, Copy)]
pub(crate) struct Content {
    offset: u64,
    pub size: u64,
    pub digest: [u8; 32],
}

const IMPLIED_FOLDER: Node = Node { kind: Kind::Folder, mode: 0o755, modified: 0 };

impl Context {
    /// The name under which a client sends a Dockerfile that is not in the context's folder.
    pub const OUTSIDE_DOCKERFILE: &str = ".sandgate.Dockerfile";

    /// Reads a tar archive, which may be compressed. `limit` applies to its uncompressed size, together
    /// with later downloads.
    pub fn read(archive: impl Read, limit: ByteSize) -> io::Result<Self> {
        let mut this = Self {
            spool: tempfile::tempfile()?,
            used: 0,
            limit,
            index_bytes: 0,
            entries: BTreeMap::from([(PathBuf::new(), IMPLIED_FOLDER)]),
            downloads: BTreeMap::new(),
        };
        let mut input = decompressed(archive)?.take(limit.0.saturating_add(1));
        let is_whole = read_entries(&mut input, |entry| {
            let name = entry.path()?.into_owned();
            this.add_entry(entry, &name).map_err(|error| with_path(&name, error))
        });
        match is_whole {
            _ if input.limit() == 0 => Err(this.too_large()),
            Ok(false) => Err(invalid("the archive is empty or cut short")),
            other => other.map(|_| this),
        }
    }

    /// Returns the Dockerfile's text, and then removes what `.dockerignore` excludes.
    pub fn take_dockerfile(&mut self, path: &str) -> Result<String, String> {
        let dockerfile = self.text(path)?.ok_or_else(|| format!("the context has no `{path}`"))?;
        let own = self.text(&format!("{path}{}", Ignore::FILE))?;
        let ignore = Ignore::parse(&own.or(self.text(Ignore::FILE)?).unwrap_or_default())?;
        // In reverse, so that an excluded folder stays if something in it does.
        let mut kept = Vec::<(PathBuf, Node)>::new();
        for (path, node) in std::mem::take(&mut self.entries).into_iter().rev() {
            let is_needed =
                path.parent().is_none() || kept.last().is_some_and(|(it, _)| it.starts_with(&path));
            let is_ours = path.to_str().is_some_and(|it| it.starts_with(Self::OUTSIDE_DOCKERFILE));
            if is_needed || !(is_ours || ignore.excludes(&path)) {
                kept.push((path, node));
            }
        }
        self.entries = kept.into_iter().collect();
        Ok(dockerfile)
    }

    pub fn add_download(&mut self, url: String, content: impl Read) -> io::Result<()> {
        let kind = Kind::File(self.store(content)?);
        self.downloads.insert(url, Node { kind, mode: 0o600, modified: 0 });
        Ok(())
    }

    fn add_entry(&mut self, entry: &mut tar::Entry<impl Read>, name: &Path) -> io::Result<()> {
        if name.components().any(|part| part == Component::ParentDir) {
            return Err(invalid("it would reach outside the context"));
        }
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        let header = entry.header();
        let (mode, modified) = (header.mode()? & 0o7777, header.mtime().unwrap_or(0));
        let kind = match header.entry_type() {
            EntryType::Directory => Kind::Folder,
            EntryType::Symlink => Kind::Symlink(link.clone()),
            EntryType::Fifo => Kind::Pipe,
            EntryType::Link => match self.entries.get(&relative(&link)).map(|it| &it.kind) {
                None | Some(Kind::Folder) => {
                    return Err(invalid("it links to no file in the context"));
                }
                Some(kind) => kind.clone(),
            },
            EntryType::Char | EntryType::Block => return Err(invalid("a device cannot be copied")),
            _ => Kind::File(self.store(entry)?),
        };
        let path = relative(name);
        let mut new = vec![(path.clone(), Node { kind, mode, modified })];
        for parent in path.ancestors().skip(1) {
            self.count(parent.as_os_str().len())?;
            match self.entries.get(parent) {
                Some(Node { kind: Kind::Folder, .. }) => break,
                Some(_) => return Err(invalid("it lies below something that is not a folder")),
                None => new.push((parent.to_owned(), IMPLIED_FOLDER)),
            }
        }
        self.count(path.as_os_str().len() + link.as_os_str().len())?;
        self.entries.extend(new.into_iter().filter(|(path, _)| path.parent().is_some()));
        Ok(())
    }

    fn count(&mut self, name_bytes: usize) -> io::Result<()> {
        self.index_bytes += name_bytes + INDEX_BYTES_PER_ENTRY / 2;
        let fits = (self.index_bytes <= MAX_INDEX_BYTES).then_some(());
        fits.ok_or_else(|| invalid("the context has too many files; the limit is about a million"))
    }

    fn store(&mut self, mut content: impl Read) -> io::Result<Content> {
        let (offset, mut hasher) = (self.used, Sha256::new());
        let (mut spool, mut buffer) = (BufWriter::new(&self.spool), [0; 1 << 15]);
        loop {
            let length = content.read(&mut buffer)?;
            self.used += length as u64;
            if self.used > self.limit.0 {
                return Err(self.too_large());
            }
            if length == 0 {
                spool.flush()?;
                return Ok(Content {
                    offset,
                    size: self.used - offset,
                    digest: hasher.finalize().into(),
                });
            }
            hasher.update(&buffer[..length]);
            spool.write_all(&buffer[..length])?;
        }
    }

    fn too_large(&self) -> io::Error {
        invalid(format!("the context takes more than {} (`builds.max_context`)", self.limit))
    }

    pub(crate) fn open(&self, content: Content) -> impl Read {
        Reader { spool: &self.spool, offset: content.offset }.take(content.size)
    }

    fn text(&self, path: &str) -> Checked<Option<String>> {
        let Some((_, Node { kind: Kind::File(content), .. })) = self.resolve(Path::new(path))
        else {
            return Ok(None);
        };
        let name = if path == Self::OUTSIDE_DOCKERFILE { "Dockerfile" } else { path };
        if content.size > MAX_TEXT_BYTES {
            return Err(format!("`{name}` is larger than 1 MiB"));
        }
        let mut bytes = Vec::new();
        self.open(*content).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
        // A comment may be in any encoding.
        let is_bad = |line: &[u8]| {
            !line.trim_ascii_start().starts_with(b"#") && str::from_utf8(line).is_err()
        };
        match bytes.split(|byte| *byte == b'\n').position(is_bad) {
            Some(index) => {
                Err(format!("line {} of `{name}` is not UTF-8; save the file so", index + 1))
            }
            None => Ok(Some(String::from_utf8_lossy(&bytes).into())),
        }
    }

    /// Follows all links, as if the context were the root of a file system.
    pub(crate) fn resolve(&self, path: &Path) -> Option<(&PathBuf, &Node)> {
        let mut rest = VecDeque::from_iter(path.iter().map(OsString::from));
        let (mut current, mut links) = (PathBuf::new(), 0..MAX_LINKS);
        while let Some(part) = rest.pop_front() {
            current = relative(&current.join(part));
            if let Kind::Symlink(target) = &self.entries.get(&current)?.kind {
                links.next()?;
                current.pop();
                target.iter().rev().for_each(|part| rest.push_front(part.into()));
            }
        }
        self.entries.get_key_value(&current)
    }

    /// Everything in a folder, at any depth, each folder before its content.
    pub(crate) fn below(&self, folder: &Path) -> impl Iterator<Item = (&Path, &Node)> {
        let after = self.entries.range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
        after.map_while(move |(path, node)| Some((path.strip_prefix(folder).ok()?, node)))
    }

    /// The names in a folder that match.
    pub(crate) fn matches(
        &self,
        folder: &Path,
        glob: &Glob,
        budget: &Budget,
    ) -> Checked<Vec<PathBuf>> {
        let mut matches = Vec::new();
        for (name, _) in self.resolve(folder).into_iter().flat_map(|(real, _)| self.below(real)) {
            let is_match = name.iter().nth(1).is_none() && glob.matches(name.as_os_str());
            budget.spend(if is_match {
                INDEX_BYTES_PER_ENTRY + folder.as_os_str().len()
            } else {
                1
            })?;
            matches.extend(is_match.then(|| folder.join(name)));
        }
        Ok(matches)
    }
}

struct Reader<'a> {
    spool: &'a File,
    offset: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.spool.read_at(buffer, self.offset).inspect(|length| self.offset += *length as u64)
    }
}
