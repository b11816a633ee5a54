//! An image's configuration, which lists its layers. The cache stores only this record and the
//! layers.

use sandgate_model::ImageConfig;

use super::error::{ImageError, Result};
use crate::{
    images::MAX_IMAGE_LAYERS,
    registry::{ConfigFile, Digest, Platform, RegistryError},
};

pub(super) struct ImageRecord(ConfigFile);

impl ImageRecord {
    pub(super) fn parse(json: &[u8]) -> Result<Self> {
        let record = Self(serde_json::from_slice(json)?);
        if !serde_json::from_slice::<Platform>(json)?.is_this_machine() {
            return Err(RegistryError::UnsupportedPlatform.into());
        }
        match record.layers().len() {
            1..=MAX_IMAGE_LAYERS => Ok(record),
            count => Err(ImageError::Invalid(format!(
                "it has {count} layers, and must have 1 to {MAX_IMAGE_LAYERS}"
            ))),
        }
    }

    /// The digests of the uncompressed layers, lowest first.
    pub(super) fn layers(&self) -> &[Digest] {
        &self.0.rootfs.diff_ids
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

    pub(super) fn config(&self) -> ImageConfig {
        self.0.config()
    }
}
