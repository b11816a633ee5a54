//! Fetches an image from a registry into the cache.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use sandgate_model::{Image, RegistryLogin};
use tokio::sync::Semaphore;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{
    cache::{Cache, LockedImage, ScratchFolder},
    config::ImagesConfig,
    error::Result,
    layer::SizeBudget,
};
use crate::{
    Audience, KeyedMutex, Progress,
    registry::{Access, Descriptor, Digest, Reference, RemoteImage, Repository},
};

const LAYERS_AT_ONCE_PER_IMAGE: usize = 3;
/// The limit applies to each API key separately, so that a key that uses a slow registry delays
/// only itself.
const PULLS_AT_ONCE: usize = 8;

/// The key includes the registry and the audience, so that a slow download does not block another
/// registry or audience.
type LayerKey = (Digest, String, Audience);

pub(super) struct Puller {
    pub cache: Cache,
    pub config: ImagesConfig,
    slots: Mutex<HashMap<Audience, Arc<Semaphore>>>,
    /// Pulls that share a layer handle it one at a time, so that only the first pull downloads it.
    layer_locks: KeyedMutex<LayerKey>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct PullParams {
    pub name: Reference,
    pub owner: Audience,
    pub image: Image,
}

impl PullParams {
    pub(super) fn audience(&self) -> Audience {
        match &self.image.credentials {
            None => Audience::Everyone,
            Some(RegistryLogin::Caller(_) | RegistryLogin::Storage(_)) => self.owner.clone(),
            Some(RegistryLogin::Operator(login)) => Audience::OperatorLogin(login.id()),
        }
    }

    fn name_by_digest(&self, manifest: Digest) -> Reference {
        let (registry, repository) = (self.name.registry(), self.name.repository());
        Reference::with_digest(registry.into(), repository.into(), manifest.to_string())
    }
}

impl Puller {
    pub(super) fn new(cache: Cache, config: ImagesConfig) -> Self {
        Self { cache, config, slots: Mutex::default(), layer_locks: KeyedMutex::default() }
    }

    pub(super) async fn pull(
        &self,
        request: &PullParams,
        progress: Progress,
    ) -> Result<LockedImage> {
        let PullParams { name, owner, image } = request;
        let slots = self.slots_of(owner);
        let _slot = slots.acquire().await;
        progress.send_replace(format!("asking the registry for {name}"));
        let repository = Repository::open(image, Access::Pull, &self.config.registries()).await?;
        if let Some(unchanged) = self.find_unchanged(request, &repository).await? {
            return Ok(unchanged);
        }
        let RemoteImage { digest, config, layers } = repository.image().await?;
        let image = self.cache.blocking(move |cache| cache.add_record(&config)).await?;
        let layers = image.record.match_layers(layers)?;

        let sizes = layers.iter().map(|(_, blob)| blob.size);
        let total = sizes.fold(0, u64::saturating_add);
        SizeBudget { limit: self.config.max_size, used: 0 }.take(total)?;
        let pull = Pull {
            puller: self,
            request,
            repository: Arc::new(repository),
            scratch: self.cache.blocking(Cache::scratch).await?,
            unpacked: AtomicU64::new(0),
            reporter: Arc::new(ProgressReporter {
                name: name.whole(),
                total,
                done: AtomicU64::new(0),
                progress,
            }),
        };
        let fetched = pull.fetch(&image, digest, layers).await;
        self.cache.discard(&pull.scratch).await;
        fetched.map(|()| image)
    }

    /// If this name was pulled before, asks the registry for its digest alone, and returns the
    /// cached image with that digest.
    async fn find_unchanged(
        &self,
        request: &PullParams,
        repository: &Repository,
    ) -> Result<Option<LockedImage>> {
        let find = |name: Reference| {
            let audience = request.audience();
            self.cache.blocking(move |cache| cache.find_pulled(&name, &audience))
        };
        if find(request.name.clone()).await?.is_none() {
            return Ok(None);
        }
        let Some(digest) = repository.current_digest().await? else { return Ok(None) };
        let pinned = request.name_by_digest(digest);
        if request.name.digest().is_some_and(|asked| Some(asked) != pinned.digest()) {
            return Ok(None);
        }
        let Some(image) = find(pinned).await? else { return Ok(None) };
        let scratch = self.cache.blocking(Cache::scratch).await?;
        let linked =
            self.cache.link_pulled_name(&image, &request.name, &request.audience(), &scratch);
        self.cache.discard(&scratch).await;
        linked.map(|()| Some(image))
    }

    fn slots_of(&self, owner: &Audience) -> Arc<Semaphore> {
        let new = || Arc::new(Semaphore::new(PULLS_AT_ONCE));
        self.slots.lock().entry(owner.clone()).or_insert_with(new).clone()
    }
}

struct Pull<'a> {
    puller: &'a Puller,
    request: &'a PullParams,
    repository: Arc<Repository>,
    scratch: ScratchFolder,
    unpacked: AtomicU64,
    reporter: Arc<ProgressReporter>,
}

impl Pull<'_> {
    async fn fetch(
        &self,
        image: &LockedImage,
        manifest: Digest,
        layers: Vec<(Digest, Descriptor)>,
    ) -> Result<()> {
        self.reporter.advance(0);
        stream::iter(layers)
            .map(Ok)
            .try_for_each_concurrent(LAYERS_AT_ONCE_PER_IMAGE, |(digest, blob)| {
                self.fetch_layer(digest, blob)
            })
            .await?;
        let (cache, audience) = (&self.puller.cache, &self.request.audience());
        [&self.request.name_by_digest(manifest), &self.request.name]
            .into_iter()
            .try_for_each(|name| cache.link_pulled_name(image, name, audience, &self.scratch))
    }

    async fn fetch_layer(&self, digest: Digest, blob: Descriptor) -> Result<()> {
        let (name, audience) = (&self.request.name, &self.request.audience());
        let key = (digest, name.registry().to_owned(), audience.clone());
        let _lock = self.puller.layer_locks.lock(key).await;
        let size = match self.puller.cache.reusable_layer(&digest, audience) {
            Some(size) => {
                self.reporter.advance(blob.size);
                size
            }
            None => self.download(digest, &blob).await?,
        };
        self.unpacked.fetch_add(self.budget().take(size)?, Relaxed);
        Ok(())
    }

    async fn download(&self, digest: Digest, blob: &Descriptor) -> Result<u64> {
        let reporter = self.reporter.clone();
        let pieces = self.repository.layer(blob)?;
        let pieces = pieces.inspect_ok(move |piece| reporter.advance(piece.len() as u64));
        let content = SyncIoBridge::new(StreamReader::new(pieces));
        let audience = &self.request.audience();
        self.puller.cache.add_layer(digest, content, audience, self.budget(), &self.scratch).await
    }

    fn budget(&self) -> SizeBudget {
        SizeBudget { limit: self.puller.config.max_size, used: self.unpacked.load(Relaxed) }
    }
}

struct ProgressReporter {
    name: String,
    total: u64,
    done: AtomicU64,
    progress: Progress,
}

impl ProgressReporter {
    fn advance(&self, bytes: u64) {
        let before = self.done.fetch_add(bytes, Relaxed);
        let done = (before + bytes) >> 20;
        if bytes == 0 || done != before >> 20 {
            let (name, total) = (&self.name, self.total.div_ceil(1 << 20));
            self.progress.send_replace(format!("pulling {name}: {done} of {total} MiB"));
        }
    }
}
