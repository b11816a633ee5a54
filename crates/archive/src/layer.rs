//! How a layer marks deletions and attributes, in a tar archive and in an overlay's folder.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

/// In an archive, `.wh.name` deletes `name` from the layers below.
pub(crate) const WHITEOUT_PREFIX: &str = ".wh.";
/// In an archive, this entry hides everything that the layers below have in its folder.
pub(crate) const OPAQUE_ENTRY: &str = ".wh..wh..opq";
/// The attribute that marks such an opaque folder in an overlay mounted with `userxattr`.
pub(crate) const OPAQUE_XATTR: &str = "user.overlay.opaque";
pub(crate) const PAX_XATTR_PREFIX: &str = "SCHILY.xattr.";

/// The files that the runtime adds to every sandbox, which no image should have. `.sandgate` contains
/// the caller's environment variables.
pub const RUNTIME_FILES: [&str; 6] =
    [".sandgate", ".dockerenv", "etc/mtab", "etc/hosts", "etc/hostname", "etc/resolv.conf"];

/// The name that a whiteout deletes, if `name` is a whiteout's.
pub(crate) fn deleted_by(name: &OsStr) -> Option<&OsStr> {
    name.as_bytes().strip_prefix(WHITEOUT_PREFIX.as_bytes()).map(OsStr::from_bytes)
}

/// Whether an attribute belongs to the image, and neither to the overlay nor to this machine.
pub(crate) fn is_portable(xattr: &str) -> bool {
    xattr == "security.capability"
        || xattr.starts_with("system.posix_acl_")
        || (xattr.starts_with("user.") && !xattr.starts_with("user.overlay."))
}
