//! Packs what the sandbox has changed, for a backend that cannot see its files.

use std::{
    collections::HashSet,
    env, fs,
    io::{self, BufReader, BufWriter, Seek},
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
use crate::{blocking, state_dir::StateDir, workspace::Workspace};

pub(crate) async fn pack_changes(
    workspace: &Workspace,
    state_dir: &StateDir,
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
    let changes = Changes { root: "/".into(), since, left_out, volume, trusts_listing: is_last };
    let (mut listing, state_dir) =
        (SyncIoBridge::new(StreamReader::new(listing)), state_dir.clone());
    let layer = blocking::payload(move |output| {
        if !is_last {
            return changes.pack(BufReader::new(listing), output);
        }
        // Both go through files, so that the stopped processes never wait for the network.
        let (mut names, mut layer) = (state_dir.temporary_file()?, state_dir.temporary_file()?);
        io::copy(&mut listing, &mut names).and_then(|_| names.rewind())?;
        let suspension = Suspension::begin();
        changes.pack(BufReader::new(names), BufWriter::new(&layer))?;
        drop(suspension);
        layer.rewind().and_then(|()| io::copy(&mut layer, output)).map(drop)
    });
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let reply = PackedChanges {
        mark,
        architecture: env::consts::ARCH.into(),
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
