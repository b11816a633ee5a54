//! What one `COPY` or `ADD` takes from the context.

use std::{
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use sandgate_archive::{append, blank_header, decompressed, relative};
use serde::Serialize;
use sha2::{Digest, Sha256};
use tar::{Archive, Builder, EntryType};

use crate::{
    Checked, Context, Glob,
    budget::Budget,
    context::{Content, Kind, Node},
};

/// It is serialised as a digest of the names, modes and content, but not the times.
#[derive(Clone, Default, Serialize)]
pub struct Selection {
    #[serde(skip)]
    items: Vec<Item>,
    digest: [u8; 32],
}

#[derive(Clone)]
enum Item {
    File(PathBuf, Node),
    /// Its content is copied, without the folder itself.
    Folder(PathBuf),
    Archive(Content),
    Text(String, String),
}

impl Selection {
    pub fn count(&self) -> usize {
        self.items.len()
    }

    /// An archive counts as a folder.
    pub fn has_folder(&self) -> bool {
        self.items.iter().any(|item| matches!(item, Item::Folder(_) | Item::Archive(_)))
    }

    /// Writes a tar archive of it. Root owns all but the entries that come from an archive.
    pub fn write(&self, context: &Context, output: impl Write) -> io::Result<()> {
        let mut tar = Builder::new(output);
        for item in &self.items {
            match item {
                Item::File(name, node) => write_node(&mut tar, context, name, node)?,
                Item::Folder(folder) => context
                    .below(folder)
                    .try_for_each(|(name, node)| write_node(&mut tar, context, name, node))?,
                Item::Archive(content) => repack(&mut tar, decompressed(context.open(*content))?)?,
                Item::Text(name, text) => {
                    let mut header = blank_header(EntryType::Regular);
                    header.set_mode(0o644);
                    header.set_size(text.len() as u64);
                    header.set_mtime(jiff::Timestamp::now().as_second() as u64);
                    append(&mut tar, header, Path::new(name), None, text.as_bytes())?;
                }
            }
        }
        tar.finish()
    }

    /// A pattern with wildcards may match nothing.
    pub(crate) fn add_matches(
        &mut self,
        context: &Context,
        pattern: &str,
        unpacks: bool,
        budget: &Budget,
    ) -> Checked<()> {
        let mut depth = 0usize;
        for part in Path::new(pattern).components() {
            depth = match part {
                Component::Normal(_) => depth + 1,
                Component::ParentDir => depth
                    .checked_sub(1)
                    .ok_or_else(|| format!("`{pattern}` is outside the context"))?,
                _ => depth,
            };
        }
        let (mut paths, mut has_wildcard) = (vec![PathBuf::new()], false);
        for part in &relative(Path::new(pattern)) {
            let Some(glob) = Glob::of(&part.to_string_lossy())? else {
                paths.iter_mut().for_each(|path| path.push(part));
                continue;
            };
            has_wildcard = true;
            for folder in std::mem::take(&mut paths) {
                paths.extend(context.matches(&folder, &glob, budget)?);
            }
        }
        for path in paths {
            self.items.push(match context.resolve(&path) {
                Some((real, Node { kind: Kind::Folder, .. })) => {
                    budget.spend(context.below(real).count())?;
                    Item::Folder(real.clone())
                }
                Some((_, Node { kind: Kind::File(it), .. }))
                    if unpacks && is_archive(context, *it) =>
                {
                    Item::Archive(*it)
                }
                Some((_, node)) => {
                    Item::File(path.file_name().unwrap_or_default().into(), node.clone())
                }
                None if has_wildcard => continue,
                None => {
                    return Err(format!(
                        "`{pattern}` is not in the context, or .dockerignore excludes it"
                    ));
                }
            });
        }
        Ok(())
    }

    pub(crate) fn add_text(&mut self, name: String, text: String) {
        self.items.push(Item::Text(name, text));
    }

    pub(crate) fn add_file(&mut self, name: &str, node: Node) {
        self.items.push(Item::File(name.into(), node));
    }

    pub(crate) fn compute_digest(&mut self, context: &Context) {
        let mut hasher = Sha256::new();
        let mut add = |kind: &str, name: &Path, mode: u32, content: &[u8]| {
            let name = name.as_os_str().as_bytes();
            hasher.update(format!("{kind} {mode} {} {} ", name.len(), content.len()));
            hasher.update([name, content].concat());
        };
        for item in &self.items {
            let nodes: Box<dyn Iterator<Item = (&Path, &Node)>> = match item {
                Item::File(name, node) => Box::new([(&**name, node)].into_iter()),
                Item::Folder(folder) => {
                    add("content", Path::new(""), 0, &[]);
                    Box::new(context.below(folder))
                }
                Item::Archive(content) => {
                    add("archive", Path::new(""), 0, &content.digest);
                    continue;
                }
                Item::Text(name, text) => {
                    add("text", Path::new(name), 0, text.as_bytes());
                    continue;
                }
            };
            for (name, node) in nodes {
                match &node.kind {
                    Kind::Folder => add("folder", name, node.mode, &[]),
                    Kind::File(content) => add("file", name, node.mode, &content.digest),
                    Kind::Symlink(target) => add("link", name, 0, target.as_os_str().as_bytes()),
                    Kind::Pipe => add("pipe", name, node.mode, &[]),
                }
            }
        }
        self.digest = hasher.finalize().into();
    }
}

/// As in Docker, the content decides and not the name.
fn is_archive(context: &Context, content: Content) -> bool {
    let has_first_entry = || {
        let mut archive = Archive::new(decompressed(context.open(content)).ok()?);
        archive.entries().ok()?.raw(true).next()?.ok().map(drop)
    };
    has_first_entry().is_some()
}

fn write_node(
    tar: &mut Builder<impl Write>,
    context: &Context,
    name: &Path,
    node: &Node,
) -> io::Result<()> {
    let header = |kind, size| {
        let mut header = blank_header(kind);
        header.set_size(size);
        header.set_mode(node.mode);
        header.set_mtime(node.modified);
        header
    };
    match &node.kind {
        Kind::File(it) => {
            append(tar, header(EntryType::Regular, it.size), name, None, context.open(*it))
        }
        Kind::Folder => append(tar, header(EntryType::Directory, 0), name, None, io::empty()),
        Kind::Symlink(to) => {
            append(tar, header(EntryType::Symlink, 0), name, Some(to), io::empty())
        }
        Kind::Pipe => append(tar, header(EntryType::Fifo, 0), name, None, io::empty()),
    }
}

/// Copies an archive's records unchanged, without its end marker.
fn repack(tar: &mut Builder<impl Write>, archive: impl Read) -> io::Result<()> {
    for record in Archive::new(archive).entries()?.raw(true) {
        let record = record?;
        tar.append(&record.header().clone(), record)?;
    }
    Ok(())
}
