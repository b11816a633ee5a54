//! The files and folders that a container runtime adds to an image.

use std::{
    env,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink},
    path::Path,
};

use anyhow::{Context, Result};
use sandgate_jail::{Ids, Plan};

/// All sandboxes have the same name, so that a fork's files still match its host name.
pub(super) const HOST_NAME: &str = "sandbox";

const STANDARD_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
    fe00::0\tip6-localnet\nff00::0\tip6-mcastprefix\nff02::1\tip6-allnodes\nff02::2\tip6-allrouters\n";

/// Runs inside the new root, so the image's links cannot lead out of it.
pub(super) fn create(plan: &Plan, ids: Ids) -> Result<()> {
    if plan.root.pristine {
        for folder in ["/tmp", "/data/logs"].into_iter().filter(|_| !plan.for_build) {
            create_world_writable(folder).with_context(|| format!("cannot make {folder}"))?;
        }
        fs::create_dir_all("/etc").context("cannot make /etc")?;
        replace("/etc/hosts", &format!("{STANDARD_HOSTS}127.0.1.1\t{HOST_NAME}\n"))?;
        replace("/etc/hostname", &format!("{HOST_NAME}\n"))?;
        if ids == Ids::Single && Path::new("/etc/apt/apt.conf.d").is_dir() {
            // With a single id, apt would notice that its change of user had no effect, and stop.
            replace("/etc/apt/apt.conf.d/00-one-id", "APT::Sandbox::User \"root\";\n")?;
        }
    }
    if Path::new("/etc").is_dir() {
        replace("/etc/resolv.conf", &plan.resolv_conf)?;
        // A regular `/etc/mtab` from the image would be out of date.
        if !Path::new("/etc/mtab").is_symlink() {
            fs::remove_file("/etc/mtab").ok();
            symlink("/proc/mounts", "/etc/mtab").ok();
        }
    }
    // Programs look for this file to detect a container, and then avoid systemd and the like.
    File::options().write(true).create_new(true).mode(0o755).open("/.dockerenv").ok();
    let workdir = Path::new("/").join(plan.root.workdir.as_deref().unwrap_or_default());
    fs::create_dir_all(&workdir)
        .and_then(|()| env::set_current_dir(&workdir))
        .with_context(|| format!("cannot enter the image's WORKDIR {}", workdir.display()))
}

fn create_world_writable(folder: &str) -> io::Result<()> {
    if fs::symlink_metadata(folder).is_err() {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o1777))?;
    }
    Ok(())
}

/// Replaces a file. Images often have a dangling link in place of these files.
fn replace(path: &str, text: &str) -> Result<()> {
    // Overwriting a regular file is faster than removing it, which the overlay has to record.
    if fs::symlink_metadata(path).is_ok_and(|old| !old.is_file() || old.mode() & 0o777 != 0o644) {
        fs::remove_file(path).ok();
    }
    fs::write(path, text).with_context(|| format!("cannot write {path}"))
}
