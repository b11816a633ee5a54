//! Packs and unpacks whole folders, as streamed tar archives.
//!
//! An archive is unpacked into a staging folder, and moved into place only after all of it has
//! proved valid.

use std::{
    error::Error,
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read, Write},
    mem::ManuallyDrop,
    os::unix::fs::{OpenOptionsExt, PermissionsExt, lchown},
    path::{Path, PathBuf},
};

use sandgate_archive::{Walk, read_entries, with_path};
use sandgate_link::{
    Payload, Refusal,
    calls::{PackFolder, UnpackFolder, Unpacked},
};
use tar::{Builder, EntryType, Header};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{StagingDir, invalid, locate, relocate::relocate};
use crate::{account::Account, blocking, disk::Disk, files::create_folders, workspace::Workspace};

const OWNER_CAN_ENTER_AND_WRITE: u32 = 0o700;

pub(crate) async fn pack(
    workspace: &Workspace,
    call: PackFolder,
    _: Payload,
) -> Result<((), Option<Payload>), Refusal> {
    let folder = locate(workspace, &call.path);
    let walk = Walk::whole(&folder)
        .map_err(|error| Refusal::cannot(format!("pack {}", call.path), error))?;
    let archive = blocking::payload(move |output| {
        // Dropping the builder would write the end marker, and make a broken archive look complete.
        let mut archive = ManuallyDrop::new(Builder::new(output));
        write_entries(&mut archive, &folder, walk)?;
        archive.finish()
    });
    Ok(((), Some(archive)))
}

fn write_entries(archive: &mut Builder<impl Write>, folder: &Path, walk: Walk) -> io::Result<()> {
    for found in walk {
        let (path, metadata) = found?;
        let name = path.strip_prefix(folder).map_err(io::Error::other)?;
        let mut header = Header::new_gnu();
        header.set_metadata(&metadata);
        let appended = if metadata.is_dir() {
            archive.append_data(&mut header, name, io::empty())
        } else if metadata.is_symlink() {
            path.read_link().and_then(|target| archive.append_link(&mut header, name, target))
        } else if metadata.is_file() {
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
            file.and_then(|file| {
                // The header states this length, even if the workload changes the file meanwhile.
                let mut content = file.take(metadata.len());
                archive.append_data(&mut header, name, &mut content)?;
                let whole = content.limit() == 0;
                whole.then_some(()).ok_or_else(|| io::Error::other("it shrank while it was read"))
            })
        } else {
            continue;
        };
        match appended {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(with_path(&path, error));
            }
            _ => {}
        }
    }
    Ok(())
}

pub(crate) async fn unpack(
    workspace: &Workspace,
    disk: &Disk,
    call: UnpackFolder,
    archive: Payload,
) -> Result<(Unpacked, Option<Payload>), Refusal> {
    let (target, owner) = (locate(workspace, &call.path), workspace.account(call.user.as_deref())?);
    let archive = SyncIoBridge::new(StreamReader::new(archive));
    let failed = |error| Refusal::cannot(format!("unpack into {}", call.path), error);
    disk.require_space().map_err(failed)?;
    let unpacked = blocking::run(move || unpack_into(archive, &target, &owner)).await;
    Ok((unpacked.map_err(failed)?, None))
}

fn unpack_into(archive: impl Read, target: &Path, owner: &Account) -> io::Result<Unpacked> {
    let nearest = target.ancestors().find(|folder| folder.exists());
    let staging = StagingDir::inside(nearest.ok_or(ErrorKind::NotFound)?)?;
    let (unpacked, read_only) = stage(archive, &staging.0)?;
    if !owner.is_agent_user() {
        chown_tree(&staging.0, owner)?;
    }
    create_folders(target, owner)?;
    let target = target.canonicalize()?;
    let mut moves = Vec::new();
    plan_moves(&staging.0, &target, &target, &mut moves)?;
    for (from, to) in moves {
        relocate(&from, &to).map_err(|error| with_path(&to, error))?;
    }
    for (folder, mode) in read_only.into_iter().rev() {
        // The archive may have changed a link in the folder's path, so check where the path leads.
        if let Ok(folder) = target.join(folder).canonicalize()
            && folder.starts_with(&target)
        {
            fs::set_permissions(folder, Permissions::from_mode(mode))?;
        }
    }
    Ok(unpacked)
}

/// Unpacks into `staging`. Also returns the folders whose modes can be set only after they have
/// been filled and moved.
fn stage(input: impl Read, staging: &Path) -> io::Result<(Unpacked, Vec<(PathBuf, u32)>)> {
    let (mut unpacked, mut read_only) = (Unpacked::default(), Vec::new());
    let is_whole = read_entries(input, |entry| {
        let name = entry.path()?.into_owned();
        let kind = entry.header().entry_type();
        if matches!(kind, EntryType::Fifo | EntryType::Char | EntryType::Block) {
            return Err(with_path(&name, invalid("pipes and devices can't be unpacked")));
        }
        if !entry.unpack_in(staging).map_err(|error| with_path(&name, root_cause(&error)))? {
            return Err(with_path(&name, escape_error()));
        }
        unpacked.entries += 1;
        unpacked.bytes += entry.size();

        let mode = entry.header().mode().unwrap_or(0o755) & 0o777;
        if kind.is_dir() && !mode & OWNER_CAN_ENTER_AND_WRITE != 0 {
            let folder = staging.join(name.strip_prefix("/").unwrap_or(&name)).canonicalize()?;
            let inside = folder.strip_prefix(staging).map_err(io::Error::other)?;
            fs::set_permissions(&folder, Permissions::from_mode(OWNER_CAN_ENTER_AND_WRITE))?;
            read_only.extend(inside.file_name().map(|_| (inside.to_owned(), mode)));
        }
        Ok(())
    });
    if unpacked.entries == 0
        && is_whole.as_ref().is_err_and(|it| it.kind() == ErrorKind::InvalidData)
    {
        return Err(invalid("this is not a sound, uncompressed tar archive"));
    }
    if !is_whole? {
        return Err(invalid("the archive is cut short"));
    }
    Ok((unpacked, read_only))
}

fn escape_error() -> io::Error {
    invalid("it would reach outside the target")
}

/// Strips the messages that the tar library wraps around an error, since they name the staging
/// folder.
fn root_cause(error: &io::Error) -> io::Error {
    let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    let mut causes: Vec<_> = causes.map(ToString::to_string).collect();
    if causes.iter().any(|cause| cause.contains("outside of destination")) {
        return escape_error();
    }
    let cause = causes.pop().unwrap_or_default();
    match error.kind() {
        ErrorKind::Other | ErrorKind::NotFound | ErrorKind::AlreadyExists => invalid(cause),
        kind => io::Error::new(kind, cause),
    }
}

fn chown_tree(folder: &Path, owner: &Account) -> io::Result<()> {
    for found in Walk::whole(folder)? {
        // This fails unless the agent is root.
        let _ = lchown(found?.0, Some(owner.uid.as_raw()), Some(owner.gid.as_raw()));
    }
    Ok(())
}

/// Lists the renames that merge `staged` into `existing`. Fails if a file and a folder conflict.
fn plan_moves(
    staged: &Path,
    existing: &Path,
    target: &Path,
    moves: &mut Vec<(PathBuf, PathBuf)>,
) -> io::Result<()> {
    for found in Walk::new(staged, 1)? {
        let (from, metadata) = found?;
        let to = existing.join(from.file_name().unwrap_or_default());
        let clash =
            |what: &str| Err(with_path(&to, io::Error::new(ErrorKind::AlreadyExists, what)));
        match (fs::symlink_metadata(&to), metadata.is_dir()) {
            (Ok(old), false) if old.is_dir() => return clash("a folder is in the way"),
            (Err(_), _) | (Ok(_), false) => moves.push((from, to)),
            (Ok(_), true) if !to.is_dir() => return clash("a file is in the way"),
            (Ok(_), true) => {
                let real = to.canonicalize()?;
                if !real.starts_with(target) {
                    return Err(with_path(&to, invalid("this link leads outside the target")));
                }
                plan_moves(&from, &real, target, moves)?;
            }
        }
    }
    Ok(())
}
