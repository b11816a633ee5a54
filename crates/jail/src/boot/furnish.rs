//! The files and folders that a container runtime adds to an image.

use std::{
    env,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result};
use sandgate_jail::{Ids, Plan};

/// The same everywhere, so that a fork's files still fit its name.
pub(super) const HOST_NAME: &str = "sandbox";

/// Runs inside the new root, so the image's links cannot lead out of it.
pub(super) fn furnish(plan: &Plan, ids: Ids) -> Result<()> {
    if plan.root.pristine {
        for folder in ["/tmp", "/data/logs"] {
            open_to_all(folder).with_context(|| format!("cannot make {folder}"))?;
        }
        fs::create_dir_all("/etc").context("cannot make /etc")?;
        let hosts = format!("127.0.0.1\tlocalhost\n::1\tlocalhost\n127.0.1.1\t{HOST_NAME}\n");
        replace("/etc/hosts", &hosts)?;
        replace("/etc/hostname", &format!("{HOST_NAME}\n"))?;
        if ids == Ids::Single && Path::new("/etc/apt/apt.conf.d").is_dir() {
            // Apt would notice that its change of user had no effect, and stop.
            replace("/etc/apt/apt.conf.d/00-one-id", "APT::Sandbox::User \"root\";\n")?;
        }
    }
    if Path::new("/etc").is_dir() {
        replace("/etc/resolv.conf", &plan.resolv_conf)?;
    }
    let workdir = Path::new("/").join(plan.root.workdir.as_deref().unwrap_or_default());
    fs::create_dir_all(&workdir)
        .and_then(|()| env::set_current_dir(&workdir))
        .with_context(|| format!("cannot enter the image's WORKDIR {}", workdir.display()))
}

fn open_to_all(folder: &str) -> io::Result<()> {
    if fs::symlink_metadata(folder).is_err() {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o1777))?;
    }
    Ok(())
}

/// Images often have a dangling link in place of these files.
fn replace(path: &str, text: &str) -> Result<()> {
    fs::remove_file(path).ok();
    fs::write(path, text).with_context(|| format!("cannot write {path}"))
}
