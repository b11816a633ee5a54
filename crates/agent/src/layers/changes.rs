//! Packs what the sandbox has changed, for a backend that cannot see its files.

use std::{
    collections::HashSet,
    env, fs,
    io::{self, BufReader},
    path::{Path, PathBuf},
};

use rustix::process::{getegid, geteuid};
use sandgate_archive::{Changes, PassStart, RUNTIME_FILES, relative};
use sandgate_link::{
    Payload, Refusal,
    calls::{PackChanges, PackedChanges},
};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::suspend::Suspension;
use crate::{blocking, workspace::Workspace};

pub(crate) async fn pack_changes(
    workspace: &Workspace,
    boot: &PassStart,
    call: PackChanges,
    listing: Payload,
) -> Result<(PackedChanges, Option<Payload>), Refusal> {
    let failed = |error| Refusal::cannot("pack the sandbox's changes", error);
    let volume = call.volume.map(|path| relative(Path::new(&path)));
    let mut left_out = mount_points().map_err(failed)?;
    left_out.retain(|mount| Some(mount) != volume.as_ref());
    left_out.extend(RUNTIME_FILES.map(PathBuf::from));

    let is_last = call.after.is_some();
    let (since, volume, mark) = match call.after {
        Some(mark) => {
            let since = rmp_serde::from_slice(&mark).map_err(io::Error::other).map_err(failed)?;
            (since, None, mark)
        }
        None => {
            let now = || PassStart::now(Suspension::begin().all.iter().copied());
            let mark = blocking::run(move || rmp_serde::to_vec(&now()).map_err(io::Error::other));
            (boot.clone(), volume, mark.await.map_err(failed)?.into())
        }
    };
    let changes = Changes { root: "/".into(), since, left_out, volume };
    let listing = BufReader::new(SyncIoBridge::new(StreamReader::new(listing)));
    let layer = blocking::payload(move |output| {
        let _suspension = is_last.then(Suspension::begin);
        changes.pack(listing, output)
    });
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let reply = PackedChanges {
        mark,
        env: env::vars_os().map(|(name, value)| (text(name), text(value))).collect(),
        folder: text(workspace.start_dir(None).into()),
        ids: (geteuid().as_raw(), getegid().as_raw()),
    };
    Ok((reply, Some(layer)))
}

fn mount_points() -> io::Result<HashSet<PathBuf>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let mount_point = |line: &str| {
        let path = line.split(' ').nth(4)?.replace(r"\040", " ").replace(r"\134", r"\");
        Some(relative(Path::new(&path)))
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(mount_point).collect())
}
