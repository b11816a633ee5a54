//! Renames a file or folder, by copying if the kernel refuses. It refuses between file systems, and
//! for a folder in an overlay's lower layers.

use std::{
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::Path,
};

use sandgate_archive::{Walk, with_path};

use super::{StagingDir, invalid};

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
    // The source is removed only after the whole copy is in place.
    let staging = StagingDir::inside(folder)?;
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
        return Err(with_path(from, invalid("a pipe, socket or device can't be copied there")));
    }
    // This fails unless the agent is root.
    let _ = lchown(to, Some(metadata.uid()), Some(metadata.gid()));
    if !metadata.is_symlink() {
        File::open(to)?.set_modified(metadata.modified()?)?;
        fs::set_permissions(to, metadata.permissions())?;
    }
    Ok(())
}
