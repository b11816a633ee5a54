//! The backend's folder, and the layers that sandboxes and snapshots share.
//!
//! ```text
//! sandboxes/<backend>/<id>/pins/
//! snapshots/<id>/{pins/, root.json}
//! drafts/<id>/pins/                    a snapshot that is still being written
//! layers/<name>/{pin, files/, size}
//! ```
//!
//! Each layer and image has a file called its *pin*. A sandbox or snapshot that uses the layer
//! keeps a hard link to that file in its own `pins` folder. The link count therefore tracks the
//! users across processes and crashes, and a layer is removed when only its own link is left.
//!
//! A built image's `pins` folder also has its configuration, which so passes to all that is made from it.

use std::{
    fs::{self, File, Permissions},
    io, iter,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use sandgate_jail::{ResourceLevel, Root};
use sandgate_model::{ImageConfig, SnapshotId};

use super::{blocking::blocking, jail::Jail};

pub(super) const PINS: &str = "pins";
const ROOT: &str = "root.json";
const PIN: &str = "pin";
const CONFIG: &str = "config";
pub(super) const FILES: &str = "files";
pub(super) const SIZE: &str = "size";
const DRAFTS: &str = "drafts";
const LAYERS: &str = "layers";
const SNAPSHOTS: &str = "snapshots";
const TRASH: &str = "trash";

/// Overlayfs can stack 500 layers, and one is reserved for the host's own folder.
const MAX_LAYERS: usize = 499;

pub(super) struct Storage {
    pub folder: PathBuf,
    /// The reason why no sandbox can start in this folder, if there is one.
    pub unusable_reason: Option<&'static str>,
    jail: Arc<Jail>,
}

/// A snapshot that is still being written. It has one new layer, and cannot be used until it is
/// published.
pub(super) struct Draft {
    folder: PathBuf,
    /// The new layer. It has a folder for each mount, named after the mount's index.
    pub files: PathBuf,
}

impl Draft {
    pub(super) fn pins(&self) -> PathBuf {
        self.folder.join(PINS)
    }

    pub(super) fn set_size(&self, bytes: u64) -> io::Result<()> {
        fs::write(self.files.with_file_name(SIZE), bytes.to_string())
    }

    /// Replaces the configuration that the draft has inherited, without changing the shared file.
    pub(super) fn set_config(&self, config: &ImageConfig) -> io::Result<()> {
        if_present(fs::remove_file(self.pins().join(CONFIG)))?;
        fs::write(self.pins().join(CONFIG), serde_json::to_vec(config)?)
    }
}

impl Storage {
    pub(super) fn open(folder: &Path, jail: Arc<Jail>) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // Workloads can create setuid programs, which other users of the machine must not be able
        // to run.
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        for name in [LAYERS, SNAPSHOTS, TRASH] {
            fs::create_dir_all(folder.join(name))?;
        }
        let on_overlay = rustix::fs::statfs(folder)?.f_type == libc::OVERLAYFS_SUPER_MAGIC;
        let unusable_reason = on_overlay.then_some(
            "no sandbox can start while the data folder is on overlayfs, as a container's own files \
             are: mount a volume there, or choose another with --data-dir",
        );
        let storage = Self { folder: folder.canonicalize()?, unusable_reason, jail };
        for leftover in children(&storage.folder.join(TRASH))? {
            storage.remove_later(leftover);
        }
        for layer in children(&storage.folder.join(LAYERS))? {
            storage.discard_if_unused(&layer)?;
        }
        Ok(storage)
    }

    pub(super) fn supplies(&self) -> io::Result<Vec<ResourceLevel>> {
        Ok(ResourceLevel::of_disk(File::open(&self.folder)?)?.collect())
    }

    pub(super) fn check_free_space(&self) -> io::Result<()> {
        ResourceLevel::require_disk_room(File::open(&self.folder)?, 0)
    }

    /// Takes the lock that allows one eviction of each kind at a time, across processes. Existing
    /// folders serve as the locks, because a new file cannot be created on a full disk.
    pub(super) fn lock_evictions(&self, for_disk: bool) -> io::Result<File> {
        let folder = File::open(self.folder.join(if for_disk { LAYERS } else { SNAPSHOTS }))?;
        folder.lock().map(|()| folder)
    }

    /// Makes a path relative to the backend's folder, as the helper requires.
    pub(super) fn relative(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.folder).unwrap_or(path).into()
    }

    pub(super) fn snapshot(&self, id: &SnapshotId) -> PathBuf {
        self.folder.join(SNAPSHOTS).join(id.as_str())
    }

    pub(super) fn snapshots(&self) -> io::Result<Vec<PathBuf>> {
        children(&self.folder.join(SNAPSHOTS))
    }

    /// Returns a snapshot's root file system, if the snapshot exists, and pins its layers in the
    /// folder `pins`. The layers then remain even if the snapshot is deleted.
    pub(super) fn pin_snapshot(&self, id: &SnapshotId, pins: &Path) -> io::Result<Option<Root>> {
        // The snapshot is read after it is pinned. If it is still there, no deletion came in between.
        match if_present(share_pins(&self.snapshot(id).join(PINS), pins))? {
            Some(()) => self.read_snapshot(id),
            None => Ok(None),
        }
    }

    /// Returns a complete snapshot's root file system without pinning its layers.
    pub(super) fn read_snapshot(&self, id: &SnapshotId) -> io::Result<Option<Root>> {
        let text = if_present(fs::read(self.snapshot(id).join(ROOT)))?;
        text.map(|text| Ok(serde_json::from_slice(&text)?)).transpose()
    }

    /// Removes a snapshot, or the draft that a crash left of it, with the layers that nothing else uses.
    pub(super) fn delete_snapshot(&self, id: &SnapshotId) -> io::Result<()> {
        // The draft goes first, so that another process cannot publish it between the two steps.
        self.discard(&self.draft_folder(id))?;
        self.discard(&self.snapshot(id))
    }

    fn draft_folder(&self, id: &SnapshotId) -> PathBuf {
        self.folder.join(DRAFTS).join(id.as_str())
    }

    /// Begins the snapshot `id`, which will have `root` beneath its new layer.
    pub(super) fn draft_snapshot(&self, id: &SnapshotId, root: Option<&Root>) -> io::Result<Draft> {
        if root
            .iter()
            .flat_map(|root| &root.mounts)
            .any(|overlay| overlay.layers.len() >= MAX_LAYERS)
        {
            let reason =
                format!("its image and the snapshots it descends from have {MAX_LAYERS} layers");
            return Err(io::Error::other(reason));
        }
        // An earlier attempt with the same id may have crashed.
        self.discard(&self.draft_folder(id))?;
        self.draft(self.draft_folder(id))
    }

    /// The bytes that the layers of `root` take.
    pub(super) fn size_of(&self, root: &Root) -> u64 {
        let layers = root.mounts.iter().take(1).flat_map(|overlay| &overlay.layers);
        layers.map(|files| size_of(layer_of(&self.folder.join(files)))).sum()
    }

    /// Creates a draft in the new folder `folder`. After a crash, discarding that folder or its parent frees
    /// the draft's layer.
    pub(super) fn draft(&self, folder: PathBuf) -> io::Result<Draft> {
        let name = SnapshotId::random().to_string();
        let layer = self.folder.join(LAYERS).join(&name);
        let make = || {
            // A layer without a pin would never be removed, so move the layer into place only after
            // it has its pin.
            let unplaced = folder.join("layer");
            fs::create_dir_all(&unplaced)?;
            fs::create_dir(folder.join(PINS))?;
            File::create_new(unplaced.join(PIN))?;
            fs::hard_link(unplaced.join(PIN), folder.join(PINS).join(&name))?;
            self.jail.create_folder(&unplaced.join(FILES))?;
            fs::rename(unplaced, &layer)
        };
        match make() {
            Ok(()) => Ok(Draft { folder, files: layer.join(FILES) }),
            Err(error) => self.discard(&folder).and(Err(error)),
        }
    }

    /// Turns the draft into the snapshot `id`, which consists of `root` with the draft's layer on
    /// top.
    pub(super) fn publish(&self, draft: &Draft, mut root: Root, id: &SnapshotId) -> io::Result<()> {
        for (index, overlay) in root.mounts.iter_mut().enumerate() {
            overlay.layers.insert(0, self.relative(&draft.files).join(index.to_string()));
        }
        self.publish_without_layer(draft, &root, id)
    }

    /// Turns the draft into the snapshot `id`, which consists of `root` alone.
    pub(super) fn publish_without_layer(
        &self,
        draft: &Draft,
        root: &Root,
        id: &SnapshotId,
    ) -> io::Result<()> {
        fs::write(draft.folder.join(ROOT), serde_json::to_vec(root)?)?;
        fs::rename(&draft.folder, self.snapshot(id))
    }

    /// Removes a draft. Does nothing if the draft has been published.
    pub(super) fn discard_draft(&self, draft: Draft) -> io::Result<()> {
        self.discard(&draft.folder)
    }

    /// Moves a folder to the trash, together with the layers that only this folder had pinned. The
    /// disk space is freed in the background.
    pub(super) fn discard(&self, folder: &Path) -> io::Result<()> {
        let trashed = self.folder.join(TRASH).join(SnapshotId::random().as_str());
        if if_present(fs::rename(folder, &trashed))?.is_none() {
            return Ok(());
        }
        let unpinned = self.unpin(&trashed);
        self.remove_later(trashed);
        unpinned
    }

    /// Removes a folder, and returns once its disk space is free. The folder must contain no pins.
    pub(super) async fn remove_now(&self, folder: &Path) -> io::Result<()> {
        // Move the folder away first, so that no snapshot copies it while it is partly removed.
        let trashed = self.folder.join(TRASH).join(SnapshotId::random().as_str());
        if_present(fs::rename(folder, &trashed))?;
        self.jail.remove(&trashed).await
    }

    /// Releases the pins in `folder` and in its subfolders. A sandbox's folder may contain drafts
    /// that a crash left behind, each with its own pins.
    fn unpin(&self, folder: &Path) -> io::Result<()> {
        let holders = iter::once(folder.to_owned()).chain(children(folder)?);
        for pins in holders.map(|holder| holder.join(PINS)).filter(|pins| pins.is_dir()) {
            for pin in children(&pins)? {
                if_present(fs::remove_file(&pin))?;
                let name = pin.file_name().unwrap_or_default();
                self.discard_if_unused(&self.folder.join(LAYERS).join(name))?;
            }
        }
        Ok(())
    }

    fn discard_if_unused(&self, layer: &Path) -> io::Result<()> {
        match if_present(fs::metadata(layer.join(PIN)))? {
            Some(pin) if pin.nlink() == 1 => self.discard(layer),
            _ => Ok(()),
        }
    }

    fn remove_later(&self, tree: PathBuf) {
        let jail = self.jail.clone();
        tokio::spawn(async move {
            if let Err(error) = jail.remove(&tree).await {
                tracing::warn!(%error, "files stay on the disk until the next start");
            }
        });
    }
}

/// Returns once everything written to the file system of `folder` would survive a power cut. This
/// includes a snapshot's lower layers, and is much faster than flushing many files one by one.
pub(super) async fn flush(folder: &Path) -> io::Result<()> {
    let folder = File::open(folder)?;
    blocking(move || Ok(rustix::fs::syncfs(folder)?)).await
}

/// The configuration in the folder `pins`, if what it pins descends from a built image.
pub(super) fn own_config(pins: &Path) -> io::Result<Option<ImageConfig>> {
    let text = if_present(fs::read(pins.join(CONFIG)))?;
    text.map(|text| Ok(serde_json::from_slice(&text)?)).transpose()
}

/// The folder of the layer that has these files, in the image cache or here.
pub(super) fn layer_of(files: &Path) -> &Path {
    files.ancestors().find(|it| it.ends_with(FILES)).and_then(Path::parent).unwrap_or(files)
}

/// The disk space that a layer uses, in bytes, or zero if that was not recorded.
pub(super) fn size_of(layer: &Path) -> u64 {
    fs::read_to_string(layer.join(SIZE)).ok().and_then(|size| size.parse().ok()).unwrap_or(0)
}

pub(super) fn share_pins(from: &Path, to: &Path) -> io::Result<()> {
    fs::read_dir(from)?.try_for_each(|pin| {
        let pin = pin?;
        fs::hard_link(pin.path(), to.join(pin.file_name()))
    })
}

pub(super) fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|child| Ok(child?.path())).collect()
}

pub(super) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_draft_left_by_a_crash_is_unusable_and_is_freed_by_its_id() {
        let data = tempfile::tempdir().unwrap();
        let jail = Arc::new(Jail::new().await.unwrap());
        let (id, pins) = (SnapshotId::random(), data.path().join(PINS));
        fs::create_dir(&pins).unwrap();
        let crashed = Storage::open(data.path(), jail.clone()).unwrap();
        let draft = crashed.draft(crashed.draft_folder(&id)).unwrap();
        // The crash came at the last moment, just before the rename that publishes the draft.
        fs::write(draft.folder.join(ROOT), "{}").unwrap();

        let storage = Storage::open(data.path(), jail).unwrap();
        assert!(draft.files.exists());
        assert!(storage.pin_snapshot(&id, &pins).unwrap().is_none());
        assert!(storage.read_snapshot(&id).unwrap().is_none());
        for _ in 0..2 {
            storage.delete_snapshot(&id).unwrap();
            for folder in [DRAFTS, LAYERS, SNAPSHOTS] {
                assert!(children(&storage.folder.join(folder)).unwrap().is_empty(), "{folder}");
            }
        }
    }
}
