//! Fetching an image from a registry into the cache.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use backon::{ExponentialBuilder, Retryable};
use futures::{StreamExt, TryStreamExt, stream};
use oci_client::{Reference, RegistryOperation, manifest::OciDescriptor};
use sandgate_model::Credentials;
use tokio::sync::Semaphore;

use super::{
    ImagesConfig,
    cache::{Audience, Cache, Held, Scratch},
    error::{ImageError, Result},
    layer::Room,
    record::Digest,
    registry::Repository,
};
use crate::{Progress, turns::Turns};

const LAYERS_AT_ONCE_PER_IMAGE: usize = 3;
const LAYERS_AT_ONCE: usize = 16;

/// One registry cannot hold up another's layers, nor one audience another's.
type LayerKey = (Digest, String, Audience);

pub(super) struct Puller {
    pub cache: Cache,
    pub config: ImagesConfig,
    downloads: Semaphore,
    /// Images that share a layer take turns at it, so that only the first downloads it.
    turns: Turns<LayerKey>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Request {
    pub name: Reference,
    pub audience: Audience,
    pub credentials: Option<Credentials>,
}

impl Puller {
    pub(super) fn new(cache: Cache, config: ImagesConfig) -> Self {
        Self { cache, config, downloads: Semaphore::new(LAYERS_AT_ONCE), turns: Turns::default() }
    }

    pub(super) async fn pull(&self, request: &Request, progress: Progress) -> Result<Held> {
        let Request { name, credentials, .. } = request;
        let operation = RegistryOperation::Pull;
        let repository =
            Repository::sign_in(name, credentials.as_ref(), operation, &self.config).await?;
        let manifest = repository.manifest().await?;
        let config = repository.config(&manifest.config).await?;
        let image = self.cache.blocking(move |cache| cache.admit(&config)).await?;
        let layers = image.record.match_layers(manifest.layers)?;

        let sizes = layers.iter().map(|(_, blob)| blob.size.unsigned_abs());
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
    async fn fetch(&self, image: &Held, layers: Vec<(Digest, OciDescriptor)>) -> Result<()> {
        self.meter.advance(0);
        stream::iter(layers)
            .map(Ok)
            .try_for_each_concurrent(LAYERS_AT_ONCE_PER_IMAGE, |(digest, blob)| {
                self.fetch_layer(digest, blob)
            })
            .await?;
        let Request { name, audience, .. } = self.request;
        self.puller.cache.name_pulled(image, name, audience, &self.scratch)
    }

    async fn fetch_layer(&self, digest: Digest, blob: OciDescriptor) -> Result<()> {
        let Request { name, audience, .. } = self.request;
        let key = (digest, name.registry().to_owned(), audience.clone());
        let _turn = self.puller.turns.take(key).await;
        let size = match self.puller.cache.reusable_layer(&digest, audience) {
            Some(size) => {
                self.meter.advance(blob.size.unsigned_abs());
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

    async fn download(&self, digest: Digest, blob: &OciDescriptor) -> Result<u64> {
        let _permit = self.puller.downloads.acquire().await;
        let meter = self.meter.clone();
        let content = self.repository.layer(blob, move |bytes| meter.advance(bytes as u64)).await?;
        let audience = &self.request.audience;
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
