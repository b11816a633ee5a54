//! The calls on folders and their entries. As with single files, the agent uses its own
//! permissions.

mod archive;
mod relocate;
mod watch;

use std::{
    fs::{self, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

pub(crate) use archive::{pack, unpack};
use sandgate_archive::Walk;
use sandgate_link::{
    Refusal,
    calls::{Entry, EntryKind, ListFolder, MadeFolder, MakeFolder, Move, Remove, Stat},
};
pub(crate) use watch::{Watchers, read_changes, unwatch, watch};

use crate::{
    account::AccountNames,
    blocking,
    dedup::{self, Deduplicator},
    files::create_folders,
    scratch,
    workspace::Workspace,
};

const LISTING_LIMIT: usize = 100_000;
const LISTED_PATHS_LIMIT: usize = 32 << 20;

pub(crate) async fn stat(workspace: &Workspace, call: Stat) -> Result<Entry, Refusal> {
    let entry = describe(&locate(workspace, &call.path), &AccountNames::load());
    entry.map_err(|error| Refusal::cannot(format!("find {}", call.path), error))
}

pub(crate) async fn list(workspace: &Workspace, call: ListFolder) -> Result<Vec<Entry>, Refusal> {
    let folder = locate(workspace, &call.path);
    let listing = blocking::run(move || {
        let (names, mut entries, mut text) = (AccountNames::load(), Vec::new(), 0);
        for found in Walk::new(&folder, call.depth)? {
            let (path, metadata) = found?;
            let entry = entry(&path, metadata, &names);
            text += entry.path.len() + entry.link_target.as_ref().map_or(0, String::len);
            if entries.len() == LISTING_LIMIT || text > LISTED_PATHS_LIMIT {
                let limits = format!("it has over {LISTING_LIMIT} entries or 32 MiB of names");
                return Err(invalid(limits + " to that depth"));
            }
            entries.push(entry);
        }
        Ok(entries)
    });
    listing.await.map_err(|error| Refusal::cannot(format!("list {}", call.path), error))
}

pub(crate) async fn make(workspace: &Workspace, call: MakeFolder) -> Result<MadeFolder, Refusal> {
    let (folder, owner) = (locate(workspace, &call.path), workspace.account(call.user.as_deref())?);
    let existed = folder.is_dir();
    let made =
        create_folders(&folder, &owner).and_then(|()| describe(&folder, &AccountNames::load()));
    let entry = made.map_err(|error| Refusal::cannot(format!("make {}", call.path), error))?;
    Ok(MadeFolder { entry, existed })
}

pub(crate) async fn rename(
    workspace: &Workspace,
    dedup: &'static Deduplicator,
    call: Move,
) -> Result<Entry, Refusal> {
    let fingerprint = dedup::fingerprint((&call.from, &call.to));
    let (from, to) = (locate_named(workspace, &call.from)?, locate_named(workspace, &call.to)?);
    let owner = workspace.account(call.user.as_deref())?;
    let work = move || {
        if !fs::symlink_metadata(&from)?.is_dir() && to.is_dir() && !to.is_symlink() {
            return Err(invalid("that is a folder, so add the file's name to it"));
        }
        if to.starts_with(&from) && to != from {
            return Err(invalid("that is inside it"));
        }
        to.parent().map(|folder| create_folders(folder, &owner)).transpose()?;
        relocate::relocate(&from, &to)?;
        describe(&to, &AccountNames::load())
    };
    let failed = move |error| Refusal::cannot(format!("move {} to {}", call.from, call.to), error);
    let begin = || Ok(async move { blocking::run(work).await.map_err(failed) });
    dedup.run_once(call.once, fingerprint, begin).await
}

pub(crate) async fn remove(workspace: &Workspace, call: Remove) -> Result<(), Refusal> {
    let path = locate_named(workspace, &call.path)?;
    let removed = match fs::remove_file(&path) {
        Err(_) if path.is_dir() && !path.is_symlink() && call.recursive => {
            blocking::run(|| fs::remove_dir_all(path)).await
        }
        Err(_) if path.is_dir() && !path.is_symlink() => fs::remove_dir(path),
        other => other,
    };
    match removed {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(Refusal::cannot(format!("remove {}", call.path), error))
        }
        _ => Ok(()),
    }
}

/// Resolves a path and drops any trailing slash, which would make the kernel follow a final
/// symbolic link.
fn locate(workspace: &Workspace, path: &str) -> PathBuf {
    workspace.path(path).components().collect()
}

/// Resolves a path for a destructive call. The path must end in a name, so that an empty variable
/// in a caller's script cannot select the whole working directory or root.
fn locate_named(workspace: &Workspace, path: &str) -> Result<PathBuf, Refusal> {
    let unnamed = || Refusal::invalid(format!("the path {path:?} must end in a name"));
    Path::new(path).file_name().map(|_| locate(workspace, path)).ok_or_else(unnamed)
}

fn describe(path: &Path, names: &AccountNames) -> io::Result<Entry> {
    Ok(entry(path, fs::symlink_metadata(path)?, names))
}

fn entry(path: &Path, own: Metadata, names: &AccountNames) -> Entry {
    let link_target = own.is_symlink().then(|| path.read_link().unwrap_or_default());
    let metadata = link_target.as_ref().and_then(|_| path.metadata().ok()).unwrap_or(own);
    Entry {
        path: path.to_string_lossy().into(),
        kind: match metadata.file_type() {
            kind if kind.is_file() => EntryKind::File,
            kind if kind.is_dir() => EntryKind::Folder,
            _ => EntryKind::Other,
        },
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        owner: names.user(metadata.uid()),
        group: names.group(metadata.gid()),
        // Times before 1970 cannot be serialized.
        modified_at: metadata
            .modified()
            .map_or(SystemTime::UNIX_EPOCH, |time| time.max(SystemTime::UNIX_EPOCH)),
        link_target: link_target.map(|target| target.to_string_lossy().into()),
    }
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message.into())
}

/// A hidden folder for work in progress. Dropping the value removes the folder and its content.
struct StagingDir(PathBuf);

impl StagingDir {
    fn inside(folder: &Path) -> io::Result<Self> {
        let path = folder.canonicalize()?.join(scratch::draft_name());
        fs::create_dir(&path)?;
        Ok(Self(path))
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
