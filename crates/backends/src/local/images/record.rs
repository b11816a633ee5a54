//! An image's configuration, which lists its layers. The cache stores only this record and the
//! layers.

use serde::Deserialize;

use super::error::{ImageError, Result};
use crate::registry::{Digest, Platform, ProcessConfig, RegistryError};

/// Docker builds no image with more layers than this.
const MAX_LAYERS: usize = 128;

#[derive(Deserialize)]
pub(super) struct ImageRecord {
    config: Option<ProcessConfig>,
    rootfs: Rootfs,
}

#[derive(Deserialize)]
struct Rootfs {
    diff_ids: Vec<Digest>,
}

impl ImageRecord {
    pub(super) fn parse(json: &[u8]) -> Result<Self> {
        let record: Self = serde_json::from_slice(json)?;
        if !serde_json::from_slice::<Platform>(json)?.is_this_machine() {
            return Err(RegistryError::UnsupportedPlatform.into());
        }
        match record.layers().len() {
            1..=MAX_LAYERS => Ok(record),
            count => Err(ImageError::Invalid(format!(
                "it has {count} layers, and must have 1 to {MAX_LAYERS}"
            ))),
        }
    }

    /// The digests of the uncompressed layers, lowest first.
    pub(super) fn layers(&self) -> &[Digest] {
        &self.rootfs.diff_ids
    }

    /// Pairs each layer with its entry in a manifest.
    pub(super) fn match_layers<T>(&self, entries: Vec<T>) -> Result<Vec<(Digest, T)>> {
        if entries.len() != self.layers().len() {
            return Err(ImageError::invalid(
                "its manifest and configuration list different layers",
            ));
        }
        Ok(self.layers().iter().copied().zip(entries).collect())
    }

    pub(super) fn process(&self) -> ProcessConfig {
        self.config.clone().unwrap_or_default()
    }
}
