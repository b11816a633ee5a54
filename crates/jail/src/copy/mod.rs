//! Copies an overlay's upper layer exactly, while its sandbox runs.
//!
//! Each pass copies only what has changed since the pass before. The copy is exact once the sandbox has
//! been frozen for a whole pass. Every name is opened relative to its folder and no link is followed,
//! because the workload can change any path at any time.

mod file;

use std::{
    collections::HashMap,
    ffi::{CStr, CString, OsStr},
    io, iter, mem,
    num::NonZero,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::PathBuf,
    sync::Arc,
    thread,
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rayon::{ThreadPoolBuilder, prelude::*};
use rustix::{
    fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat, linkat, mkdirat, openat, statat, unlinkat},
    io::Errno,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use sandgate_archive::PassStart;
use sandgate_jail::remove_tree;

use self::file::{Attributes, Original, unless_gone};
use crate::namespaces::path_of;

const MAX_THREADS: usize = 8;
/// Each level takes two descriptors and some stack.
const MAX_DEPTH: usize = 10_000;
const STACK_BYTES: usize = 256 << 20;
/// The folder in the copy that holds one name of each file with several, until the copy is complete.
const LINKS: &CStr = c"links";

/// Carries out [`sandgate_jail::Task::Copy`].
pub(crate) fn serve(from: OwnedFd, to: OwnedFd) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
    let pool = ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK_BYTES).build()?;
    mkdirat(&to, LINKS, Mode::RWXU)?;
    let links = Links { folder: open_folder(to.as_fd(), LINKS)?, by_inode: Mutex::default() };

    let mut top = Folder::default();
    for (number, line) in io::stdin().lines().enumerate() {
        let pass = Pass { number, start: serde_json::from_str(&line?)?, links: &links };
        pool.install(|| pass.update_folder(from.as_fd(), to.as_fd(), &mut top, None))?;
        println!();
    }
    remove(to.as_fd(), LINKS)?;
    println!("{}", pool.install(|| top.complete(to.as_fd()))?);
    // Freeing a large tree would only delay the exit.
    mem::forget(top);
    Ok(())
}

/// What the copy has of a folder.
#[derive(Default)]
struct Folder {
    attributes: Option<Attributes>,
    entries: HashMap<CString, Entry>,
}

enum Entry {
    Folder(Box<Folder>),
    File(Copied),
}

#[derive(Clone, Copy)]
struct Copied {
    /// The original's version. `None` if it may have changed without a trace in its status.
    version: Option<Version>,
    bytes: u64,
}

/// An inode's number, and the time of its last change.
type Version = (u64, (i64, i64));

/// The copies of the files that have several names, each named after its original's inode.
struct Links {
    folder: OwnedFd,
    by_inode: Mutex<HashMap<u64, Arc<Mutex<Option<LinkedCopy>>>>>,
}

#[derive(Clone, Copy)]
struct LinkedCopy {
    pass: usize,
    copied: Copied,
}

/// The path to an entry, for errors.
struct Location<'a> {
    parent: Option<&'a Location<'a>>,
    name: &'a CStr,
    depth: usize,
}

struct Pass<'a> {
    number: usize,
    start: PassStart,
    links: &'a Links,
}

impl Pass<'_> {
    fn update_folder(
        &self,
        from: BorrowedFd,
        to: BorrowedFd,
        folder: &mut Folder,
        parent: Option<&Location>,
    ) -> Result<()> {
        let depth = parent.map_or(0, |parent| parent.depth + 1);
        ensure!(depth <= MAX_DEPTH, "its folders are nested more than {MAX_DEPTH} deep");
        folder.attributes = Some(Attributes::read(from)?);
        let mut earlier = mem::take(&mut folder.entries);
        let mut names = HashMap::with_capacity(earlier.len());
        for entry in unless_gone(Dir::read_from(from))?.into_iter().flatten() {
            let entry = entry?;
            if ![c".", c".."].contains(&entry.file_name()) {
                let name = entry.file_name().to_owned();
                names.entry(name).or_insert_with_key(|name| earlier.remove(name));
            }
        }
        earlier.keys().try_for_each(|gone| remove(to, gone))?;
        let update = |(name, earlier): (CString, _)| {
            let entry = self.update(from, to, earlier, &Location { parent, name: &name, depth });
            Some(entry.transpose()?.map(|entry| (name, entry)))
        };
        folder.entries = names.into_par_iter().filter_map(update).collect::<Result<_>>()?;
        Ok(())
    }

    /// Brings one name up to date. Returns `None` if it has just been removed.
    fn update(
        &self,
        from: BorrowedFd,
        to: BorrowedFd,
        earlier: Option<Entry>,
        at: &Location,
    ) -> Result<Option<Entry>> {
        let failed = || format!("cannot copy {:.200}", at.path().to_string_lossy());
        let status = unless_gone(statat(from, at.name, AtFlags::SYMLINK_NOFOLLOW))?;
        let inner = match status.as_ref().map(|it| FileType::from_raw_mode(it.st_mode)) {
            Some(FileType::Directory) => {
                unless_gone(open_folder(from, at.name)).with_context(failed)?
            }
            _ => None,
        };
        let kept = match earlier {
            Some(Entry::Folder(folder)) if inner.is_some() => Some(folder),
            Some(Entry::File(copied)) if status.is_some_and(|it| copied.is_of(&it)) => {
                return Ok(Some(Entry::File(copied)));
            }
            Some(_) => remove(to, at.name).map(|()| None).with_context(failed)?,
            None => None,
        };
        let Some(inner) = inner else {
            let Some(status) = status else { return Ok(None) };
            return Ok(self
                .copy_file(from, to, at.name, status)
                .with_context(failed)?
                .map(Entry::File));
        };
        if kept.is_none() {
            mkdirat(to, at.name, Mode::RWXU).with_context(failed)?;
        }
        let (mut folder, copy) = (kept.unwrap_or_default(), open_folder(to, at.name));
        self.update_folder(
            inner.as_fd(),
            copy.with_context(failed)?.as_fd(),
            &mut folder,
            Some(at),
        )?;
        Ok(Some(Entry::Folder(folder)))
    }

    fn copy_file(
        &self,
        from: BorrowedFd,
        to: BorrowedFd,
        name: &CStr,
        status: Stat,
    ) -> io::Result<Option<Copied>> {
        let Some(original) = Original::open(from, name, status)? else { return Ok(None) };
        // The overlay's whiteouts are links to one device, and need not stay so.
        let has_other_names = status.st_nlink > 1
            && FileType::from_raw_mode(status.st_mode) != FileType::CharacterDevice;
        let (inode, ctime) = version(&status);
        let is_unchanged = self.start.is_unchanged(OsStr::from_bytes(name.to_bytes()), ctime);
        let copied = Copied {
            version: is_unchanged.then_some((inode, ctime)),
            bytes: status.st_blocks as u64 * 512,
        };
        if !has_other_names {
            return original.copy_to(to, name).map(|()| Some(copied));
        }

        let shared = self.links.by_inode.lock().entry(inode).or_default().clone();
        let (mut shared, link) = (shared.lock(), CString::new(inode.to_string())?);
        let copied = match *shared {
            Some(it) if it.pass == self.number || (is_unchanged && it.copied.is_of(&status)) => {
                Copied { version: copied.version.and(it.copied.version), bytes: 0 }
            }
            _ => {
                remove(self.links.folder.as_fd(), &link)?;
                original.copy_to(self.links.folder.as_fd(), &link)?;
                shared.insert(LinkedCopy { pass: self.number, copied }).copied
            }
        };
        linkat(&self.links.folder, &link, to, name, AtFlags::empty())?;
        Ok(Some(copied))
    }
}

impl Folder {
    /// Gives the folders below `copy` their attributes, and returns the bytes that the files take. This
    /// comes last, because filling a folder changes its times, and new files would inherit its ACL.
    fn complete(&self, copy: BorrowedFd) -> io::Result<u64> {
        let complete = |(name, entry): (&CString, &Entry)| match entry {
            Entry::File(copied) => Ok(copied.bytes),
            Entry::Folder(folder) => {
                let inner = open_folder(copy, name)?;
                let bytes = folder.complete(inner.as_fd())?;
                folder.attributes.iter().try_for_each(|it| it.apply(inner.as_fd()))?;
                Ok(bytes)
            }
        };
        self.entries.par_iter().map(complete).sum()
    }
}

impl Copied {
    fn is_of(&self, original: &Stat) -> bool {
        self.version == Some(version(original))
    }
}

impl Location<'_> {
    /// The path in the sandbox, without the index of its mount.
    fn path(&self) -> PathBuf {
        let names = Vec::from_iter(iter::successors(Some(self), |it| it.parent));
        names.iter().rev().skip(1).map(|it| OsStr::from_bytes(it.name.to_bytes())).collect()
    }
}

fn version(file: &Stat) -> Version {
    (file.st_ino, (file.st_ctime, file.st_ctime_nsec as i64))
}

fn open_folder(parent: BorrowedFd, name: &CStr) -> Result<OwnedFd, Errno> {
    openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// Removes a name from the copy, if it is there.
fn remove(folder: BorrowedFd, name: &CStr) -> io::Result<()> {
    match unlinkat(folder, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {
            remove_tree(&path_of(&folder).join(OsStr::from_bytes(name.to_bytes())))
        }
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
