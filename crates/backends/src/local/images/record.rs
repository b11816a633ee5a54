//! An image's configuration, which names its layers and is all that the cache keeps of it besides them.

use std::{
    fmt,
    io::{self, Write},
};

use oci_client::config::Architecture;
use serde::Deserialize;
use sha2::{Digest as _, Sha256};

use super::error::{ImageError, Result};
pub(super) use crate::registry::Process;

/// Docker builds no image with more.
const MAX_LAYERS: usize = 128;
/// For a configuration, or a manifest in an archive.
pub(super) const MAX_JSON_BYTES: u64 = 8 << 20;

/// This machine's, as images spell it.
pub(super) fn architecture() -> String {
    Architecture::default().to_string()
}

#[derive(Deserialize)]
pub(super) struct Record {
    #[serde(default)]
    architecture: String,
    #[serde(default)]
    os: String,
    config: Option<Process>,
    rootfs: Rootfs,
}

#[derive(Deserialize)]
struct Rootfs {
    diff_ids: Vec<Digest>,
}

impl Record {
    pub(super) fn parse(json: &[u8]) -> Result<Self> {
        let record: Self = serde_json::from_slice(json)?;
        let differs = |stated: &str, ours: &str| !stated.is_empty() && stated != ours;
        if differs(&record.os, "linux") || differs(&record.architecture, &architecture()) {
            return Err(ImageError::OtherPlatform);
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

    pub(super) fn process(&self) -> Process {
        self.config.clone().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Digest([u8; 32]);

impl Digest {
    pub(super) fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub(super) fn hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl TryFrom<String> for Digest {
    type Error = ImageError;

    fn try_from(text: String) -> Result<Self> {
        let bytes = text.strip_prefix("sha256:").and_then(|digits| hex::decode(digits).ok());
        let digest = bytes.and_then(|bytes| bytes.try_into().ok()).map(Self);
        digest.ok_or_else(|| ImageError::Invalid(format!("`{text:.80}` is not a SHA-256 digest")))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

/// Takes the digest of what is written through it.
pub(super) struct Digesting<W> {
    inner: W,
    hasher: Sha256,
}

impl<W> Digesting<W> {
    pub(super) fn new(inner: W) -> Self {
        Self { inner, hasher: Sha256::new() }
    }

    pub(super) fn finish(self) -> (W, Digest) {
        (self.inner, Digest(self.hasher.finalize().into()))
    }
}

impl<W: Write> Write for Digesting<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
