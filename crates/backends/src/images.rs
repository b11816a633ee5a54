//! What the gateway and a backend tell each other about snapshots and images.

use std::path::PathBuf;

use jiff::Timestamp;
use sandgate_model::{Image, ImageConfig, SnapshotId};

/// Docker pulls no image with more layers than this.
pub(crate) const MAX_IMAGE_LAYERS: usize = 128;

pub struct NewSnapshot {
    pub id: SnapshotId,
    /// Where to push it, for a backend with [`crate::Capabilities::saves_to_storage`].
    pub stored: Option<Image>,
}

#[derive(Clone, Debug, Default)]
pub struct Saved {
    pub handle: String,
    /// In bytes, with the image beneath it, if the backend can tell.
    pub size: Option<u64>,
    /// The part of `size` that is new.
    pub added_bytes: u64,
    /// Whether it would work as an image on another backend.
    pub is_portable: bool,
}

#[derive(Clone, Debug)]
pub struct Described {
    /// Changes whenever an image's content does, and is the same on every backend.
    pub id: String,
    /// With this after `@`, the image's name gives exactly this content.
    pub digest: Option<String>,
    pub config: ImageConfig,
}

/// The callers who may use a fetched image or layer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Audience {
    Everyone,
    /// One API key, or the callers of a gateway that has no keys.
    Owner(Option<String>),
    /// The callers who may use the operator's login with this id.
    OperatorLogin(String),
}

/// An image that a backend has pulled for one audience, or that was imported under one name.
#[derive(Clone, Debug)]
pub struct CachedImage {
    pub id: String,
    /// In full, tags first. The list is empty if the names have moved on to other images, or if
    /// version 0.1 fetched the image and it has not been used since.
    pub names: Vec<String>,
    pub audience: Option<Audience>,
    pub is_imported: bool,
    pub size: u64,
    pub last_used: Timestamp,
    /// A sandbox or a snapshot is made from it.
    pub is_in_use: bool,
    /// The files that give it these names.
    pub(crate) links: Vec<PathBuf>,
}
