//! Images from registries and archives, unpacked into layers that sandboxes share.

mod archive;
mod cache;
mod commit;
mod config;
mod error;
mod evict;
mod import;
mod layer;
mod list;
mod pull;
mod record;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use sandgate_model::{Image, ImageConfig, PullPolicy};
use tokio::sync::watch;

use self::{
    cache::{Cache, LockedImage, PIN},
    error::ImageError,
    pull::{PullParams, Puller},
    record::ImageRecord,
};
pub use self::{
    config::ImagesConfig,
    import::{import_image, remove_imported_image},
};
use super::{jail::Jail, storage::if_present};
use crate::{Audience, BackendError, CachedImage, Progress, registry::Reference};

/// An image that is ready to be mounted.
pub(super) struct UnpackedImage {
    /// The layers' folders, topmost first. All are inside the backend's folder.
    pub layers: Vec<PathBuf>,
    pub id: String,
    pub config: ImageConfig,
}

pub(super) struct Images {
    puller: Arc<Puller>,
    pending_pulls: Arc<Mutex<Vec<PendingPull>>>,
}

type Outcome = Result<Arc<LockedImage>, Arc<ImageError>>;

/// A pull in progress, which any number of starts may wait for.
#[derive(Clone)]
struct PendingPull {
    request: PullParams,
    status: watch::Receiver<String>,
    outcome: Shared<BoxFuture<'static, Outcome>>,
}

impl Images {
    /// Opens the cache in `folder`, creating the folder if necessary.
    pub(super) fn open(
        folder: PathBuf,
        config: &ImagesConfig,
        jail: Arc<Jail>,
    ) -> Result<Self, BackendError> {
        let cache = Cache::open(&folder, jail).map_err(|error| {
            BackendError::permanent(format_args!("cannot open {}: {error}", folder.display()))
        })?;
        let puller = Arc::new(Puller::new(cache, config.clone()));
        let evictor = puller.clone();
        tokio::spawn(async move { evictor.cache.evict(evictor.config.cache_size).await });
        Ok(Self { puller, pending_pulls: Arc::default() })
    }

    /// Finds or pulls the image. If `pins` is given, also hard-links the image's record into that
    /// folder. The image stays in the cache while any such link exists.
    pub(super) async fn acquire(
        &self,
        image: &Image,
        owner: Option<&str>,
        pins: Option<&Path>,
        progress: &Progress,
    ) -> Result<UnpackedImage, BackendError> {
        let report = |error: &ImageError| {
            let name = image.reference.trim();
            error.report(|cause| {
                format!(
                    "cannot get the image `{name}`: {cause}. The image `host` needs no download"
                )
            })
        };
        let locked = self.find_or_pull(image, owner, progress).await.map_err(|e| report(&e))?;
        if let Some(pins) = pins {
            self.puller.cache.pin(&locked, &pins.join(PIN)).map_err(|e| report(&e.into()))?;
        }
        let (id, config) = (locked.id.to_string(), locked.record.config());
        Ok(UnpackedImage { layers: self.puller.cache.layer_folders(&locked.record), id, config })
    }

    /// The configuration of the image that is pinned in the folder `pins`, if one is.
    pub(super) fn pinned_config(pins: &Path) -> io::Result<Option<ImageConfig>> {
        let record = if_present(fs::read(pins.join(PIN)))?;
        record
            .map(|text| Ok(ImageRecord::parse(&text).map_err(io::Error::other)?.config()))
            .transpose()
    }

    pub(super) async fn list(&self, known: &[Audience]) -> Result<Vec<CachedImage>, BackendError> {
        let known = known.to_vec();
        let listed = self.puller.cache.blocking(move |cache| cache.list(&known)).await;
        listed
            .map_err(|error| error.report(|cause| format!("cannot list the image cache: {cause}")))
    }

    pub(super) async fn remove(&self, image: &CachedImage) -> Result<(), BackendError> {
        let (cache, image) = (&self.puller.cache, image.clone());
        let trash = cache.blocking(move |cache| cache.remove(&image)).await;
        if let Some(trash) =
            trash.map_err(|it| it.report(|cause| format!("cannot remove the image: {cause}")))?
        {
            cache.discard(&trash).await;
        }
        Ok(())
    }

    /// Pushes an image made of `layers`, given topmost first. Its configuration comes from the folder
    /// `pins`.
    pub(super) async fn commit(
        &self,
        pins: &Path,
        layers: &[PathBuf],
        target: &Image,
    ) -> Result<(), BackendError> {
        let Puller { cache, config, .. } = &*self.puller;
        commit::push(cache, config, pins, layers, target).await.map_err(|error| {
            error.report(|cause| format!("cannot push the image `{}`: {cause}", target.reference))
        })
    }

    async fn find_or_pull(
        &self,
        image: &Image,
        owner: Option<&str>,
        progress: &Progress,
    ) -> Outcome {
        let name: Reference = image.reference.trim().parse().map_err(ImageError::from)?;
        let owner = Audience::Owner(owner.map(str::to_owned));
        let request = PullParams { name, owner, image: image.clone() };
        if image.pull != PullPolicy::Always {
            let wanted = request.clone();
            let find =
                move |cache: &Cache| cache.find(&wanted.name, &wanted.owner, &wanted.audience());
            match self.puller.cache.blocking(find).await? {
                Some(locked) => return Ok(Arc::new(locked)),
                None if image.pull == PullPolicy::Never => Err(ImageError::NotCached)?,
                None => {}
            }
        }

        let PendingPull { mut status, mut outcome, .. } = self.join_or_start_pull(request);
        status.mark_changed();
        loop {
            tokio::select! {
                outcome = &mut outcome => return outcome,
                Ok(()) = status.changed() => {
                    progress.send_replace(status.borrow_and_update().clone());
                }
            }
        }
    }

    /// Returns the matching pull in progress, or starts a new pull. The pull runs in its own task,
    /// so it continues if the starts that wait for it are cancelled.
    fn join_or_start_pull(&self, request: PullParams) -> PendingPull {
        let mut pending_pulls = self.pending_pulls.lock();
        if let Some(pending) = pending_pulls.iter().find(|pending| pending.request == request) {
            return pending.clone();
        }
        let (progress, status) = watch::channel("waiting for this key's other pulls".to_owned());
        let (puller, ours) = (self.puller.clone(), request.clone());
        let pull = tokio::spawn(async move { puller.pull(&ours, progress).await });
        let outcome = pull.map(|joined| Ok(Arc::new(joined.map_err(ImageError::from)??)));
        let pending = PendingPull { request, status, outcome: outcome.boxed().shared() };
        pending_pulls.push(pending.clone());

        let (puller, pending_pulls, ours) =
            (self.puller.clone(), self.pending_pulls.clone(), pending.clone());
        tokio::spawn(async move {
            // Keep the image locked until the eviction below has finished, so that the image just
            // pulled is not evicted.
            let outcome = ours.outcome.await;
            pending_pulls.lock().retain(|pending| pending.request != ours.request);
            let error = outcome.as_ref().err().map(tracing::field::display);
            tracing::info!(image = %ours.request.name, error, "a pull ended");
            puller.cache.evict(puller.config.cache_size).await;
        });
        pending
    }
}
