//! Both ends of a Dockerfile's `COPY`. The rules are those of Docker's classic builder.

use std::{
    fs,
    io::{self, ErrorKind, Read},
    path::{Path, PathBuf},
};

use sandgate_archive::{Packer, RUNTIME_FILES, Unpacker, Walk, read_entries, relative};
use sandgate_link::{
    Payload, Refusal,
    calls::{CopyIn, PackSources, Sources},
};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{account::Account, blocking, disk::Disk, files::create_folders};

const KERNEL_FOLDERS: [&str; 3] = ["dev", "proc", "sys"];

pub(crate) async fn pack_sources(
    call: PackSources,
    _: Payload,
) -> Result<(Sources, Option<Payload>), Refusal> {
    let find = |path: &String| {
        let found = fs::canonicalize(path).and_then(|real| Ok((real.metadata()?, real)));
        let (metadata, real) =
            found.map_err(|error| Refusal::cannot(format!("copy {path}"), error))?;
        Ok((PathBuf::from(Path::new(path).file_name().unwrap_or_default()), real, metadata))
    };
    let found = call.paths.iter().map(find).collect::<Result<Vec<_>, Refusal>>()?;
    let has_folder = found.iter().any(|(_, _, metadata)| metadata.is_dir());
    let archive = blocking::payload(move |output| {
        let mut packer = Packer::new(output);
        for (name, real, metadata) in found {
            if !metadata.is_dir() {
                packer.add(&real, &name, &metadata)?;
                continue;
            }
            for found in Walk::whole(&real)?.skipping(is_not_the_images) {
                let (path, metadata) = found?;
                packer.add(
                    &path,
                    path.strip_prefix(&real).map_err(io::Error::other)?,
                    &metadata,
                )?;
            }
        }
        packer.finish()
    });
    Ok((Sources { count: call.paths.len(), has_folder }, Some(archive)))
}

fn is_not_the_images(path: &Path) -> bool {
    let inside = relative(path);
    RUNTIME_FILES.iter().chain(&KERNEL_FOLDERS).any(|it| Path::new(it) == inside)
}

pub(crate) async fn copy_in(
    disk: &Disk,
    call: CopyIn,
    archive: Payload,
) -> Result<((), Option<Payload>), Refusal> {
    let owner = call.owner.as_deref().map(find_owner).transpose()?;
    let action = format!("copy to {}", call.destination);
    let failed = |error| Refusal::cannot(&action, error);
    disk.require_space().map_err(failed)?;
    let archive = SyncIoBridge::new(StreamReader::new(archive));
    blocking::run(move || unpack(archive, &call, owner)).await.map_err(failed)?;
    Ok(((), None))
}

/// Without a group, the group is the one with the user's name or number, or else the user's own.
fn find_owner(owner: &str) -> Result<Account, Refusal> {
    let with_group = (!owner.contains(':')).then(|| Account::look_up(&format!("{owner}:{owner}")));
    with_group.and_then(Result::ok).map_or_else(|| Account::look_up(owner), Ok)
}

fn unpack(archive: impl Read, call: &CopyIn, owner: Option<Account>) -> io::Result<()> {
    let Sources { count, has_folder } = call.sources;
    let is_folder = call.destination.ends_with('/') || Path::new(&call.destination).is_dir();
    if count > 1 && !is_folder {
        let cause = "with several sources, the destination must end in a slash";
        return Err(io::Error::new(ErrorKind::InvalidInput, cause));
    }
    let destination = follow_links(Path::new(&call.destination));
    let (folder, new_name) = match destination.parent().zip(destination.file_name()) {
        Some((parent, name)) if !is_folder && !has_folder => (parent, Some(Path::new(name))),
        _ => (&*destination, None),
    };
    let root = Account::current();
    if let Some(parent) = folder.parent().filter(|_| has_folder) {
        create_folders(parent, &root)?;
    }
    create_folders(folder, owner.as_ref().unwrap_or(&root))?;

    let mut unpacker = Unpacker::new(folder);
    unpacker.owner = owner.map(|owner| (owner.uid.as_raw(), owner.gid.as_raw()));
    unpacker.mode = call.mode;
    read_entries(archive, |entry| {
        let name = entry.path()?.into_owned();
        unpacker.add(entry, new_name.unwrap_or(&name)).map(drop)
    })?;
    unpacker.finish()
}

/// Follows the links in the last part of `path`, even if their target does not exist yet.
fn follow_links(path: &Path) -> PathBuf {
    const MAX_LINKS: usize = 40;
    let target = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let chain = std::iter::successors(Some(path.components().collect()), target);
    chain.take(MAX_LINKS).last().unwrap_or_default()
}
