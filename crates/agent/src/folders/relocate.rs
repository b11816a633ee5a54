//! Renames, also where the kernel will not: between file systems, and for a folder of an overlay's image.

use std::{
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::Path,
};

use super::{
    Staging, invalid,
    walk::{Walk, at},
};

pub(super) fn relocate(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
        other => return other,
    }
    let folder = to.parent().ok_or(ErrorKind::InvalidInput)?;
    let metadata = fs::symlink_metadata(from)?;
    if metadata.is_dir() && folder.canonicalize()?.starts_with(from.canonicalize()?) {
        return Err(invalid("that is inside it"));
    }
    // The source goes only once the whole copy is in place.
    let staging = Staging::inside(folder)?;
    let draft = staging.0.join("copy");
    copy(from, &metadata, &draft)?;
    fs::rename(draft, to)?;
    if metadata.is_dir() { fs::remove_dir_all(from) } else { fs::remove_file(from) }
}

fn copy(from: &Path, metadata: &Metadata, to: &Path) -> io::Result<()> {
    if metadata.is_symlink() {
        symlink(from.read_link()?, to)?;
    } else if metadata.is_file() {
        fs::copy(from, to)?;
    } else if metadata.is_dir() {
        fs::create_dir(to)?;
        for found in Walk::new(from, 1)? {
            let (path, metadata) = found?;
            copy(&path, &metadata, &to.join(path.file_name().unwrap_or_default()))?;
        }
    } else {
        return Err(at(from, invalid("a pipe, socket or device can't be copied there")));
    }
    // Only root can give a file away.
    let _ = lchown(to, Some(metadata.uid()), Some(metadata.gid()));
    if !metadata.is_symlink() {
        File::open(to)?.set_modified(metadata.modified()?)?;
        fs::set_permissions(to, metadata.permissions())?;
    }
    Ok(())
}
