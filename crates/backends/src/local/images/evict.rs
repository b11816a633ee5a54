//! Evicts images to keep the cache within its size limit.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use sandgate_model::ByteSize;

use super::{
    cache::{Cache, IMPORTED, LABELS, LAYERS, NAMES, RECORDS, SCRATCH, ScratchFolder},
    error::Result,
    record::ImageRecord,
};
use crate::{
    local::storage::{children, size_of},
    registry::Digest,
};

pub(super) struct Candidate {
    pub path: PathBuf,
    pub last_used: SystemTime,
    pub inode: u64,
    /// How many sandboxes, snapshots and imports keep the image. A start or a pull counts as one.
    pub holders: u64,
    pub layers: Vec<Digest>,
}

impl Candidate {
    /// The caller must hold the cache's lock exclusively.
    pub(super) fn read(path: PathBuf) -> Result<Self> {
        let mut file = File::open(&path)?;
        // Check the lock before the link count, because a start creates its link before it releases
        // its lock.
        let is_locked = file.try_lock().is_err();
        let metadata = file.metadata()?;
        let mut config = Vec::new();
        file.read_to_end(&mut config)?;
        Ok(Self {
            path,
            last_used: metadata.modified()?,
            inode: metadata.ino(),
            holders: u64::from(is_locked) + metadata.nlink() - 1,
            layers: ImageRecord::parse(&config)?.layers().into(),
        })
    }
}

#[derive(Default)]
struct Layer {
    /// The layer has one copy for each id mapping under which it was unpacked.
    copies: Vec<PathBuf>,
    size: u64,
    images: usize,
}

impl Cache {
    /// Removes what crashed work left behind, then the least recently used images until the rest fit.
    pub(super) async fn evict(&self, limit: ByteSize) {
        match self.blocking(move |cache| cache.move_to_trash(limit, None)).await {
            Ok(trash) => self.discard(&trash).await,
            Err(error) => tracing::warn!(%error, "cannot evict from the image cache"),
        }
    }

    /// Only renames files, because starts wait for the lock that this holds. The caller removes the
    /// files afterwards. The record `unwanted` goes even if the cache has room.
    pub(super) fn move_to_trash(
        &self,
        limit: ByteSize,
        unwanted: Option<&Path>,
    ) -> Result<ScratchFolder> {
        let _exclusive = self.lock(File::lock)?;
        let trash = self.scratch_under_lock()?;
        let move_away =
            |path: &Path| fs::rename(path, trash.path.join(path.file_name().unwrap_or_default()));
        for work in children(&self.folder.join(SCRATCH))? {
            if File::open(&work).is_ok_and(|file| file.try_lock().is_ok()) && work.exists() {
                move_away(&work)?;
            }
        }

        let mut layers: HashMap<String, Layer> = HashMap::new();
        for copy in children(&self.folder.join(LAYERS))? {
            let digest = copy.file_stem().unwrap_or_default().to_string_lossy();
            let layer = layers.entry(digest.into_owned()).or_default();
            layer.size += size_of(&copy);
            layer.copies.push(copy);
        }
        let mut total: u64 = layers.values().map(|layer| layer.size).sum();
        if total <= limit.0 && unwanted.is_none() {
            return Ok(trash);
        }

        let records = children(&self.folder.join(RECORDS))?;
        let mut images = records.into_iter().map(Candidate::read).collect::<Result<Vec<_>>>()?;
        images.sort_by_key(|image| image.last_used);
        for digest in images.iter().flat_map(|image| &image.layers) {
            layers.entry(digest.hex()).or_default().images += 1;
        }
        for image in images.into_iter().filter(|image| image.holders == 0) {
            if total <= limit.0 && unwanted != Some(&image.path) {
                continue;
            }
            for digest in image.layers {
                let layer = layers.entry(digest.hex()).or_default();
                layer.images -= 1;
                if layer.images == 0 {
                    layer.copies.iter().try_for_each(|copy| move_away(copy))?;
                    total -= layer.size;
                }
            }
            // Remove the record last, so that a crash cannot leave a layer that no record lists.
            fs::remove_file(&image.path)?;
        }
        if total > limit.0 {
            tracing::warn!(total_bytes = total, %limit, "images in use or imported overfill the cache");
        }
        self.remove_dangling_names()?;
        Ok(trash)
    }

    fn remove_dangling_names(&self) -> io::Result<()> {
        for name in children(&self.folder.join(NAMES))? {
            if !children(&name)?.iter().any(|link| link.exists()) {
                fs::remove_dir_all(name)?;
            }
        }
        for label in children(&self.folder.join(LABELS))? {
            let is_in =
                |part| self.folder.join(part).join(label.file_name().unwrap_or_default()).exists();
            if !is_in(NAMES) && !is_in(IMPORTED) {
                fs::remove_file(label)?;
            }
        }
        Ok(())
    }
}
