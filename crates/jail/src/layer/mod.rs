//! Converts an image layer from a tar stream into an overlay folder, and back.
//!
//! Both conversions run as root of the sandboxes' user namespace, so owners need no translation.
//! They also `chroot` into the folder, so no name or link can lead out of it.

mod pack;
mod unpack;

use std::{env, io, os::unix::fs::chroot, path::Path};

pub(crate) use pack::pack;
pub(crate) use unpack::unpack;

/// In a tar stream, `.wh.name` deletes `name` from the layers below.
const WHITEOUT_PREFIX: &str = ".wh.";
/// In a tar stream, this entry hides everything that the layers below have in its folder.
const OPAQUE_ENTRY: &str = ".wh..wh..opq";
/// The attribute that marks such an opaque folder in an overlay mounted with `userxattr`.
const OPAQUE_XATTR: &str = "user.overlay.opaque";
const PAX_XATTR_PREFIX: &str = "SCHILY.xattr.";

/// Whether an attribute belongs to the image, and neither to the overlay nor to this machine.
fn is_portable(xattr: &str) -> bool {
    xattr == "security.capability"
        || xattr.starts_with("system.posix_acl_")
        || (xattr.starts_with("user.") && !xattr.starts_with("user.overlay."))
}

fn confine_to(folder: &Path) -> io::Result<()> {
    chroot(folder)?;
    env::set_current_dir("/")
}

fn with_path(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| sandgate_jail::with_context(format_args!("{:.200}", path.to_string_lossy()), error)
}
