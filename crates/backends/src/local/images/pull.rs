//! Fetching an image from a registry into the cache.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use backon::{ExponentialBuilder, Retryable};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use sandgate_model::Image;
use tokio::{io::AsyncReadExt, sync::Semaphore};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{
    cache::{Audience, Cache, Held, Scratch},
    config::ImagesConfig,
    error::{ImageError, Result},
    layer::Room,
};
use crate::{
    KeyedMutex, Progress,
    registry::{Access, Descriptor, Digest, Reference, Repository},
};

const LAYERS_AT_ONCE_PER_IMAGE: usize = 3;
/// Counted for each key, so that one that names a slow registry holds up only itself.
const PULLS_AT_ONCE: usize = 8;

/// One registry cannot hold up another's layers, nor one audience another's.
type LayerKey = (Digest, String, Audience);

pub(super) struct Puller {
    pub cache: Cache,
    pub config: ImagesConfig,
    places: Mutex<HashMap<Audience, Arc<Semaphore>>>,
    /// Images that share a layer take turns at it, so that only the first downloads it.
    layer_locks: KeyedMutex<LayerKey>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Request {
    pub name: Reference,
    pub owner: Audience,
    pub image: Image,
}

impl Request {
    fn audience(&self) -> &Audience {
        if self.image.credentials.is_some() { &self.owner } else { &Audience::Everyone }
    }
}

impl Puller {
    pub(super) fn new(cache: Cache, config: ImagesConfig) -> Self {
        Self { cache, config, places: Mutex::default(), layer_locks: KeyedMutex::default() }
    }

    pub(super) async fn pull(&self, request: &Request, progress: Progress) -> Result<Held> {
        let Request { name, owner, image } = request;
        let places = self.places_of(owner);
        let _place = places.acquire().await;
        progress.send_replace(format!("asking the registry for {name}"));
        let repository = Repository::open(image, Access::Pull, &self.config.registries()).await?;
        let (config, layers) = repository.image().await?;
        let image = self.cache.blocking(move |cache| cache.admit(&config)).await?;
        let layers = image.record.match_layers(layers)?;

        let sizes = layers.iter().map(|(_, blob)| blob.size);
        let total = sizes.fold(0, u64::saturating_add);
        Room { limit: self.config.max_size, used: 0 }.take(total)?;
        let pull = Pull {
            puller: self,
            request,
            repository,
            scratch: self.cache.blocking(Cache::scratch).await?,
            unpacked: AtomicU64::new(0),
            meter: Arc::new(Meter { name: name.whole(), total, done: AtomicU64::new(0), progress }),
        };
        let fetched = pull.fetch(&image, layers).await;
        self.cache.discard(&pull.scratch).await;
        fetched.map(|()| image)
    }

    fn places_of(&self, owner: &Audience) -> Arc<Semaphore> {
        let new = || Arc::new(Semaphore::new(PULLS_AT_ONCE));
        self.places.lock().entry(owner.clone()).or_insert_with(new).clone()
    }
}

struct Pull<'a> {
    puller: &'a Puller,
    request: &'a Request,
    repository: Repository,
    scratch: Scratch,
    unpacked: AtomicU64,
    meter: Arc<Meter>,
}

impl Pull<'_> {
    async fn fetch(&self, image: &Held, layers: Vec<(Digest, Descriptor)>) -> Result<()> {
        self.meter.advance(0);
        stream::iter(layers)
            .map(Ok)
            .try_for_each_concurrent(LAYERS_AT_ONCE_PER_IMAGE, |(digest, blob)| {
                self.fetch_layer(digest, blob)
            })
            .await?;
        let (name, audience) = (&self.request.name, self.request.audience());
        self.puller.cache.name_pulled(image, name, audience, &self.scratch)
    }

    async fn fetch_layer(&self, digest: Digest, blob: Descriptor) -> Result<()> {
        let (name, audience) = (&self.request.name, self.request.audience());
        let key = (digest, name.registry().to_owned(), audience.clone());
        let _lock = self.puller.layer_locks.lock(key).await;
        let size = match self.puller.cache.reusable_layer(&digest, audience) {
            Some(size) => {
                self.meter.advance(blob.size);
                size
            }
            None => {
                let download = || self.download(digest, &blob);
                let pauses = ExponentialBuilder::new().with_jitter();
                download.retry(pauses).when(ImageError::is_transient).await?
            }
        };
        self.unpacked.fetch_add(self.room().take(size)?, Relaxed);
        Ok(())
    }

    async fn download(&self, digest: Digest, blob: &Descriptor) -> Result<u64> {
        let meter = self.meter.clone();
        let pieces = self.repository.layer(blob).await?;
        let pieces = pieces.inspect_ok(move |piece| meter.advance(piece.len() as u64));
        let content = SyncIoBridge::new(StreamReader::new(pieces).take(blob.size));
        let audience = self.request.audience();
        self.puller.cache.add_layer(digest, content, audience, self.room(), &self.scratch).await
    }

    fn room(&self) -> Room {
        Room { limit: self.puller.config.max_size, used: self.unpacked.load(Relaxed) }
    }
}

struct Meter {
    name: String,
    total: u64,
    done: AtomicU64,
    progress: Progress,
}

impl Meter {
    fn advance(&self, bytes: u64) {
        let before = self.done.fetch_add(bytes, Relaxed);
        // A retry counts its bytes again.
        let done = (before + bytes).min(self.total) >> 20;
        if bytes == 0 || done != before >> 20 {
            let (name, total) = (&self.name, self.total.div_ceil(1 << 20));
            self.progress.send_replace(format!("pulling {name}: {done} of {total} MiB"));
        }
    }
}
