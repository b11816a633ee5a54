use std::{
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Seek, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use futures::TryStreamExt;
use rustix::fs::{Gid, MemfdFlags, Uid};
use sandgate_link::{
    Payload, Refusal,
    calls::{WriteFile, Written},
};

use super::{Files, not_a_file};
use crate::{
    account::{self, Account},
    scratch::{ScratchPath, draft_name},
};

/// Replacing a larger file can block on the disk, so it is done on another thread.
const INLINE_REPLACE_LIMIT: u64 = 1 << 20;

pub(crate) async fn write(
    files: &Files,
    call: WriteFile,
    mut content: Payload,
) -> Result<(Written, Option<Payload>), Refusal> {
    let owner = files.workspace.account(call.user.as_deref())?;
    let written = async {
        files.disk.require_space()?;
        let mut draft = Draft::begin(&files.workspace.path(&call.path), &owner)?;
        let mut bytes = 0;
        while let Some(chunk) = content.try_next().await? {
            draft.file.write_all(&chunk)?;
            bytes += chunk.len() as u64;
            tokio::task::consume_budget().await;
        }
        let old_bytes = draft.existing.as_ref().map(Metadata::len);
        if bytes.max(old_bytes.unwrap_or(0)) <= INLINE_REPLACE_LIMIT {
            if old_bytes.is_some() {
                files.deferred_close.hold(&draft.target);
            }
            draft.commit(&owner)?;
        } else {
            crate::blocking::run(move || draft.commit(&owner)).await?;
        }
        io::Result::Ok((Written { bytes }, None))
    };
    written.await.map_err(|error| Refusal::cannot(format!("write {}", call.path), error))
}

/// The new content of a file. The target does not change until the draft is committed.
pub(crate) struct Draft {
    pub file: File,
    /// `None` if no file can be created in the target's folder. The draft is then kept in memory.
    path: Option<ScratchPath>,
    target: PathBuf,
    existing: Option<Metadata>,
}

impl Draft {
    pub(crate) fn begin(path: &Path, owner: &Account) -> io::Result<Self> {
        let (target, existing) = follow_links(path)?;
        if let Some(metadata) = existing.as_ref().filter(|metadata| !metadata.is_file()) {
            return Err(not_a_file(metadata));
        }
        if target.as_os_str().as_bytes().ends_with(b"/") {
            return Err(ErrorKind::IsADirectory.into());
        }
        let folder =
            target.ancestors().skip(1).find(|folder| existing.is_some() || folder.exists());
        let name = draft_name();
        let path = folder.ok_or(ErrorKind::NotFound)?.join(name);
        let (file, path) = match File::create_new(&path) {
            Ok(file) => (file, Some(ScratchPath(path))),
            Err(error) if existing.is_some() && takes_no_new_file(&error) => {
                // Check now that the target is writable, rather than after the whole upload.
                File::options().write(true).open(&target)?;
                (rustix::fs::memfd_create("draft", MemfdFlags::CLOEXEC)?.into(), None)
            }
            Err(error) => return Err(error),
        };
        match &existing {
            Some(old) => {
                let access = |file: &Metadata| (file.uid(), file.gid(), file.mode());
                if access(&file.metadata()?) != access(old) {
                    account::set_owner(&file, Uid::from_raw(old.uid()), Gid::from_raw(old.gid()))?;
                    file.set_permissions(old.permissions())?;
                }
            }
            None => owner.take_ownership(&file)?,
        }
        Ok(Self { file, path, target, existing })
    }

    pub(crate) fn commit(mut self, owner: &Account) -> io::Result<()> {
        match (&self.existing, self.target.parent()) {
            // Writing has cleared the set-id bits.
            (Some(old), _) if old.mode() & (libc::S_ISUID | libc::S_ISGID) != 0 => {
                self.file.set_permissions(old.permissions())?;
            }
            (None, Some(folder)) => create_folders(folder, owner)?,
            _ => {}
        }
        match self.path.as_ref().map(|path| fs::rename(&path.0, &self.target)) {
            Some(Err(error)) if cannot_be_replaced(&error) => {}
            Some(result) => return result,
            None => {}
        }
        self.file.rewind()?;
        io::copy(&mut self.file, &mut File::create(&self.target)?).map(drop)
    }
}

/// This happens in `/proc`, in another user's folder, and for a file mounted into a read-only root.
fn takes_no_new_file(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), NotFound | PermissionDenied | ReadOnlyFilesystem)
}

/// This happens if the target is a mount point, such as a pod's `/etc/hosts`.
fn cannot_be_replaced(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), ResourceBusy | CrossesDevices | PermissionDenied)
}

/// Returns the path that a write to `path` would change, and the metadata of what is there now.
/// Unlike `canonicalize`, this follows a dangling link.
fn follow_links(path: &Path) -> io::Result<(PathBuf, Option<Metadata>)> {
    const LINK_LIMIT: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..LINK_LIMIT {
        match fs::symlink_metadata(&path) {
            Ok(metadata) if metadata.is_symlink() => path = path.with_file_name(path.read_link()?),
            Ok(metadata) => return Ok((path, Some(metadata))),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok((path, None)),
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::new(ErrorKind::InvalidInput, "too many levels of symbolic links"))
}

/// Creates a folder and its missing parents. `owner` owns all that are created.
pub(crate) fn create_folders(folder: &Path, owner: &Account) -> io::Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.is_dir()).collect();
    for folder in missing.into_iter().rev() {
        match fs::create_dir(folder) {
            Ok(()) => owner.take_ownership(File::open(folder)?)?,
            Err(_) if folder.is_dir() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
