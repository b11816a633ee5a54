//! Reads the image that a pod runs, and lists its files.

use std::{
    collections::HashMap,
    io::{self, BufReader, Read, Write},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::core::v1::{Container, Pod};
use parking_lot::Mutex;
use sandgate_archive::{LayerIndex, Listing, decompressed};
use sandgate_model::{ByteSize, Image, OperatorLogin, RegistryLogin, StorageRegistry};
use tokio::{task::spawn_blocking, time::timeout};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{
    KeyedMutex,
    images::MAX_IMAGE_LAYERS,
    registry::{
        self, Access, Digest, DigestWriter, Layer, Registries, RegistryError, Repository, Tee,
    },
};

const MANIFEST_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_LAYER: ByteSize = ByteSize::gib(64);
/// The memory for the names in layers that have been read.
const MAX_CACHE_BYTES: usize = 128 << 20;
const BUFFER_BYTES: usize = 1 << 18;

pub(super) struct Base {
    pub repository: Arc<Repository>,
    pub config: Vec<u8>,
    pub layers: Vec<Layer>,
}

/// Why the gateway cannot build on a pod's image.
pub(super) enum Unreadable {
    ForNow(RegistryError),
    /// This includes a registry that gives no answer at all, as when the gateway has no way out.
    Always(String),
}

impl From<RegistryError> for Unreadable {
    fn from(error: RegistryError) -> Self {
        if error.is_transient() { Self::ForNow(error) } else { Self::Always(error.to_string()) }
    }
}

impl From<&str> for Unreadable {
    fn from(cause: &str) -> Self {
        Self::Always(cause.into())
    }
}

pub(super) struct Bases {
    logins: Vec<Arc<OperatorLogin>>,
    /// By the digest of the uncompressed layer.
    indexes: Mutex<HashMap<Digest, Arc<LayerIndex>>>,
    /// Snapshots that need the same layer read it one at a time, so that only the first downloads it.
    layer_locks: KeyedMutex<(String, Digest)>,
}

impl Bases {
    pub(super) fn new(logins: Vec<Arc<OperatorLogin>>) -> Self {
        Self { logins, indexes: Mutex::default(), layer_locks: KeyedMutex::default() }
    }

    /// `target` is any image in the storage registry.
    pub(super) async fn read(
        &self,
        pod: &Pod,
        container: &Container,
        target: &Image,
        registries: &Registries,
    ) -> Result<(Base, Listing), Unreadable> {
        let image =
            self.image_of(pod, container, target).ok_or("it did not come from a registry")?;
        let open = async {
            let repository = Arc::new(Repository::open(&image, Access::Pull, registries).await?);
            let remote = repository.image().await?;
            registry::Result::<_>::Ok(Base {
                repository,
                layers: remote.layers()?,
                config: remote.config,
            })
        };
        let base =
            timeout(MANIFEST_TIMEOUT, open).await.map_err(|_| "its registry does not answer")?;
        let base = base?;
        // A snapshot adds up to two.
        if base.layers.len() + 2 > MAX_IMAGE_LAYERS {
            return Err("it has too many layers".into());
        }
        let listing = self.list(&image, &base).await?;
        Ok((base, listing))
    }

    pub(super) fn remember(&self, layer: &Layer, index: Arc<LayerIndex>) {
        let mut indexes = self.indexes.lock();
        if indexes.values().map(|it| it.bytes()).sum::<usize>() > MAX_CACHE_BYTES {
            indexes.clear();
        }
        indexes.insert(layer.uncompressed, index);
    }

    /// Names the image by the digest that the node reports, since its tag may have moved. So the
    /// operator's login may be used for any key: it reads only what the sandbox has already.
    fn image_of(&self, pod: &Pod, container: &Container, target: &Image) -> Option<Image> {
        let name = container.image.clone()?;
        if StorageRegistry::is_reserved(&name) {
            let storage = target.storage().filter(|storage| storage.is_on_same_host(&name))?;
            return Some(Image::stored(name, storage.clone()));
        }
        let statuses = pod.status.iter().flat_map(|it| it.container_statuses.iter().flatten());
        let running = &statuses.into_iter().find(|it| it.name == container.name)?.image_id;
        // Containerd makes up this name for an image that was imported from a file.
        let (_, digest) =
            running.split_once('@').filter(|(name, _)| !name.contains("library/import-"))?;
        let login = self.logins.iter().find(|login| login.covers(&name));
        Some(Image {
            reference: format!("{}@{digest}", name.split('@').next()?),
            vouched: login.is_some(),
            credentials: login.cloned().map(RegistryLogin::Operator),
            ..Image::default()
        })
    }

    async fn list(&self, image: &Image, base: &Base) -> registry::Result<Listing> {
        let mut indexes = Vec::new();
        for layer in &base.layers {
            let _lock = self.layer_locks.lock((image.reference.clone(), layer.uncompressed)).await;
            let known = self.indexes.lock().get(&layer.uncompressed).cloned();
            indexes.push(match known {
                Some(index) => index,
                None => self.download(base, layer).await?,
            });
        }
        let stack = move || {
            let mut listing = Listing::default();
            indexes.iter().try_for_each(|index| listing.apply(index)).map(|()| listing)
        };
        Ok(spawn_blocking(stack).await??)
    }

    async fn download(&self, base: &Base, layer: &Layer) -> registry::Result<Arc<LayerIndex>> {
        let blob = SyncIoBridge::new(StreamReader::new(base.repository.layer(&layer.blob)?));
        let read = move || {
            let mut hasher = DigestWriter::new(io::sink());
            read_layer(decompressed(blob)?, &mut hasher)
                .map(|index| (Arc::new(index), hasher.finish().1))
        };
        let (index, digest) = spawn_blocking(read).await??;
        if digest != layer.uncompressed {
            return Err(RegistryError::Corrupt(layer.uncompressed.to_string()));
        }
        self.remember(layer, index.clone());
        Ok(index)
    }
}

/// Indexes an uncompressed layer, and copies it to `output`.
pub(super) fn read_layer(tar: impl Read, output: &mut dyn Write) -> io::Result<LayerIndex> {
    let mut limited = tar.take(MAX_LAYER.0);
    let index = LayerIndex::read(BufReader::with_capacity(BUFFER_BYTES, Tee(&mut limited, output)));
    match limited.limit() {
        0 => Err(io::Error::other(format!("a layer may take {MAX_LAYER}"))),
        _ => index,
    }
}
