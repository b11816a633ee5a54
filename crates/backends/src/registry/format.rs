//! The parts of image manifests and configurations that the gateway reads.

use std::{
    collections::BTreeMap,
    fmt,
    io::{self, Read, Write},
    str::FromStr,
};

use sandgate_model::ImageConfig;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::{
    error::{RegistryError, Result},
    platform::Platform,
};

pub(crate) mod media_type {
    pub(crate) const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
    pub(crate) const GZIP_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
    pub(crate) const ZSTD_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+zstd";
    pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
    pub(crate) const READABLE: &str = "application/vnd.oci.image.manifest.v1+json, \
        application/vnd.oci.image.index.v1+json, \
        application/vnd.docker.distribution.manifest.v2+json, \
        application/vnd.docker.distribution.manifest.list.v2+json, */*";
}

/// Either an image manifest, which has `config` and `layers`, or an index, whose `manifests` are
/// the builds of one image for different platforms.
#[derive(Deserialize)]
pub(crate) struct Manifest {
    pub config: Option<Descriptor>,
    #[serde(default)]
    pub layers: Vec<Descriptor>,
    #[serde(default)]
    pub manifests: Vec<Descriptor>,
}

impl Manifest {
    pub(super) fn parse(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json).map_err(|_| RegistryError::InvalidResponse)
    }

    pub(crate) fn is_index(&self) -> bool {
        !self.manifests.is_empty()
    }

    pub(crate) fn build_for_this_machine(&self) -> Option<&Descriptor> {
        self.manifests.iter().find(|it| it.platform.as_ref().is_some_and(Platform::is_this_machine))
    }
}

/// A reference to a blob or a manifest. The `urls` field is ignored, because it could send the
/// gateway to any address.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: String,
    pub size: u64,
    #[serde(skip_serializing)]
    pub platform: Option<Platform>,
    #[serde(skip_serializing)]
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub(super) fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self { media_type: media_type.into(), digest: digest.to_string(), size, ..Self::default() }
    }
}

/// The parts of an image's configuration that the gateway reads.
#[derive(Deserialize)]
pub(crate) struct ConfigFile {
    config: Option<ImageConfig>,
    #[serde(default)]
    pub rootfs: Rootfs,
}

#[derive(Default, Deserialize)]
pub(crate) struct Rootfs {
    /// The digests of the uncompressed layers, lowest first.
    pub diff_ids: Vec<Digest>,
}

impl ConfigFile {
    pub(crate) fn config(&self) -> ImageConfig {
        self.config.clone().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Digest([u8; 32]);

impl Digest {
    pub(crate) fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub(crate) fn hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl FromStr for Digest {
    type Err = RegistryError;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = text.strip_prefix("sha256:").and_then(|digits| hex::decode(digits).ok());
        bytes
            .and_then(|bytes| bytes.try_into().ok())
            .map(Self)
            .ok_or(RegistryError::UnsupportedDigest)
    }
}

impl TryFrom<String> for Digest {
    type Error = RegistryError;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

/// A writer that computes the digest of the data that passes through it.
pub(crate) struct DigestWriter<W> {
    inner: W,
    hasher: Sha256,
    pub length: u64,
}

impl<W> DigestWriter<W> {
    pub(crate) fn new(inner: W) -> Self {
        Self { inner, hasher: Sha256::new(), length: 0 }
    }

    pub(crate) fn finish(self) -> (W, Digest) {
        (self.inner, Digest(self.hasher.finalize().into()))
    }
}

impl<W: Write> Write for DigestWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        self.length += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// A reader that also writes what it reads.
pub(crate) struct Tee<R, W>(pub R, pub W);

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.write_all(&buffer[..count]).map(|()| count)
    }
}
