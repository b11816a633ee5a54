//! The built-in image `host`: this machine's programs and libraries, and none of its data.
//!
//! The image is stored as a snapshot with one layer, which is overlaid on the machine's folders.
//! The snapshot is named after that layer's content, so it is rebuilt only when the machine has
//! changed or restarted.

mod layout;

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use sandgate_jail::{Ids, Overlay, Root};
use sandgate_model::{ImageConfig, SnapshotId};
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use self::layout::{Entry, HostLayout};
use super::{blocking::blocking, jail::Jail, pristine_root, storage::Storage};

const SNAPSHOT_PREFIX: &str = "host.";

pub(super) struct HostImage {
    builder: Builder,
    current: Mutex<Option<SnapshotId>>,
}

impl HostImage {
    pub(super) fn new(data_dir: &Path, storage: Arc<Storage>, jail: Arc<Jail>) -> Self {
        Self {
            builder: Builder { data_dir: data_dir.into(), storage, jail },
            current: Mutex::default(),
        }
    }

    /// Returns the image's root file system, building it if necessary, and pins it in a sandbox's
    /// folder `pins`.
    pub(super) async fn pin_root(&self, pins: &Path) -> io::Result<Root> {
        let storage = &self.builder.storage;
        let mut current = self.current.lock().await;
        if let Some(id) = &*current
            && let Some(root) = storage.pin_snapshot(id, pins)?
        {
            return Ok(root);
        }
        let (builder, sandbox) = (self.builder.clone(), pins.with_file_name(""));
        let id = current.insert(blocking(move || builder.build(&sandbox)).await?);
        storage.pin_snapshot(id, pins)?.ok_or(io::ErrorKind::NotFound.into())
    }

    pub(super) fn limitation(&self, root: &Root) -> Option<&'static str> {
        let on_host = root.mounts.iter().any(|overlay| overlay.over_machine);
        (on_host && !self.builder.maps_owners()).then_some(
            "files can be added to /usr/local, but the machine's own under /usr cannot be changed: \
             use an image other than `host`, or run the gateway as root",
        )
    }
}

#[derive(Clone)]
struct Builder {
    data_dir: PathBuf,
    storage: Arc<Storage>,
    jail: Arc<Jail>,
}

impl Builder {
    /// Whether root in a sandbox owns the files that root on the machine does.
    fn maps_owners(&self) -> bool {
        matches!(self.jail.ids, Ids::Shifted { .. })
    }

    fn build(&self, sandbox: &Path) -> io::Result<SnapshotId> {
        let layout = HostLayout::scan(&self.data_dir, self.maps_owners());
        // The layer is never flushed to disk. Including the boot id means that no layer is reused
        // after the machine restarts.
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let digest = Sha256::digest(format!("{layout:?}{:?}{boot}", self.jail.ids));
        let id = format!("{SNAPSHOT_PREFIX}{}", hex::encode(&digest[..16]));
        let id = id.parse().map_err(io::Error::other)?;
        let snapshot = self.storage.snapshot(&id);
        if !snapshot.exists() {
            // The gateway has no record of this snapshot and would never delete its draft. So the draft is
            // kept in the folder of the sandbox that is starting, and is removed with that sandbox.
            let draft = self.storage.draft(sandbox.join(SnapshotId::random().as_str()))?;
            let written = self.write(&layout, &draft.files);
            let built = written.and_then(|()| self.storage.publish(&draft, root(&layout), &id));
            self.storage.discard_draft(draft)?;
            // An error does not matter if another backend on this data folder published the same
            // snapshot first.
            if !snapshot.exists() {
                built?;
            }
        }
        for other in self.storage.snapshots()? {
            let name = other.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with(SNAPSHOT_PREFIX) && other != snapshot {
                self.storage.discard(&other)?;
            }
        }
        Ok(id)
    }

    fn write(&self, layout: &HostLayout, layer: &Path) -> io::Result<()> {
        for (index, target) in layout.mounts.iter().enumerate() {
            let folder = layer.join(index.to_string());
            self.write_entry(&folder, &Entry::Folder(0o755))?;
            for (path, entry) in layout.entries_of(target) {
                self.write_entry(&folder.join(path), entry)?;
            }
        }
        Ok(())
    }

    fn write_entry(&self, path: &Path, entry: &Entry) -> io::Result<()> {
        let set_mode = |mode| fs::set_permissions(path, Permissions::from_mode(mode));
        match entry {
            Entry::Folder(mode) => fs::create_dir(path).and_then(|()| set_mode(*mode))?,
            Entry::File(mode, content) => {
                fs::write(path, content).and_then(|()| set_mode(*mode))?
            }
            Entry::Link(target) => symlink(target, path)?,
            Entry::Hidden => mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0)?,
        }
        self.jail.chown_to_sandbox_root(path)
    }
}

fn root(layout: &HostLayout) -> Root {
    let overlay = |target: &PathBuf| Overlay {
        target: target.clone(),
        layers: Vec::new(),
        over_machine: target.parent().is_some(),
    };
    pristine_root(layout.mounts.iter().map(overlay).collect(), &config())
}

pub(super) fn config() -> ImageConfig {
    ImageConfig { env: Some(vec!["LANG=C.UTF-8".into()]), ..ImageConfig::default() }
}
