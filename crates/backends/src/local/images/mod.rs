//! Images from registries and archives, unpacked into layers that sandboxes share.

mod archive;
mod cache;
mod commit;
mod config;
mod error;
mod evict;
mod import;
mod layer;
mod pull;
mod record;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use sandgate_model::{Image, PullPolicy};
use tokio::sync::watch;

use self::{
    cache::{Audience, Cache, Held, PIN},
    error::ImageError,
    pull::{Puller, Request},
};
pub use self::{
    config::ImagesConfig,
    import::{import_image, remove_imported_image},
};
use super::jail::Jail;
use crate::{BackendError, Progress, registry::Reference};

/// An image that is ready to be mounted.
pub(super) struct Unpacked {
    /// Folders under the backend's own, the topmost layer first.
    pub layers: Vec<PathBuf>,
    /// Each is `NAME=value`.
    pub env: Vec<String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
}

pub(super) struct Images {
    puller: Arc<Puller>,
    flights: Arc<Mutex<Vec<Flight>>>,
}

type Outcome = Result<Arc<Held>, Arc<ImageError>>;

/// A pull under way, which any number of starts may wait for.
#[derive(Clone)]
struct Flight {
    request: Request,
    status: watch::Receiver<String>,
    outcome: Shared<BoxFuture<'static, Outcome>>,
}

impl Images {
    /// `folder` is the cache's own, and may not exist yet.
    pub(super) fn open(
        folder: PathBuf,
        config: &ImagesConfig,
        jail: Arc<Jail>,
    ) -> Result<Self, BackendError> {
        let cache = Cache::open(&folder, jail).map_err(|error| {
            BackendError::permanent(format_args!("cannot open {}: {error}", folder.display()))
        })?;
        let puller = Arc::new(Puller::new(cache, config.clone()));
        let tidier = puller.clone();
        tokio::spawn(async move { tidier.cache.evict(tidier.config.cache_size).await });
        Ok(Self { puller, flights: Arc::default() })
    }

    /// Gets the image and, if `pins` is given, hard-links a file into that folder. The image stays in
    /// the cache while any link to that file is left.
    pub(super) async fn acquire(
        &self,
        image: &Image,
        owner: Option<&str>,
        pins: Option<&Path>,
        progress: &Progress,
    ) -> Result<Unpacked, BackendError> {
        let report = |error: &ImageError| {
            let name = image.reference.trim();
            error.report(|cause| {
                format!(
                    "cannot get the image `{name}`: {cause}. The image `host` needs no download"
                )
            })
        };
        let held = self.find_or_pull(image, owner, progress).await.map_err(|e| report(&e))?;
        if let Some(pins) = pins {
            self.puller.cache.pin(&held, &pins.join(PIN)).map_err(|e| report(&e.into()))?;
        }
        let process = held.record.process();
        Ok(Unpacked {
            layers: self.puller.cache.stack(&held.record),
            env: process.env.unwrap_or_default(),
            workdir: process.working_dir.filter(|folder| !folder.is_empty()),
            user: process.user.filter(|user| !user.is_empty()),
        })
    }

    /// Pushes an image made of `layers`, given topmost first. Its configuration comes from the image that
    /// is pinned in the folder `pins`.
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
        if image.pull != PullPolicy::Always {
            let (name, owner) = (name.clone(), owner.clone());
            match self.puller.cache.blocking(move |cache| cache.find(&name, &owner)).await? {
                Some(held) => return Ok(Arc::new(held)),
                None if image.pull == PullPolicy::Never => Err(ImageError::NotCached)?,
                None => {}
            }
        }

        let Flight { mut status, mut outcome, .. } =
            self.join(Request { name, owner, image: image.clone() });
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

    /// The pull runs as a task of its own, so it outlives the starts that wait for it.
    fn join(&self, request: Request) -> Flight {
        let mut flights = self.flights.lock();
        if let Some(flight) = flights.iter().find(|flight| flight.request == request) {
            return flight.clone();
        }
        let (progress, status) = watch::channel("waiting for this key's other pulls".to_owned());
        let (puller, ours) = (self.puller.clone(), request.clone());
        let pull = tokio::spawn(async move { puller.pull(&ours, progress).await });
        let outcome = pull.map(|joined| Ok(Arc::new(joined.map_err(ImageError::from)??)));
        let flight = Flight { request, status, outcome: outcome.boxed().shared() };
        flights.push(flight.clone());

        let (puller, flights, ours) = (self.puller.clone(), self.flights.clone(), flight.clone());
        tokio::spawn(async move {
            // Held until the eviction is over, which so spares what was only just fetched.
            let outcome = ours.outcome.await;
            flights.lock().retain(|flight| flight.request != ours.request);
            let error = outcome.as_ref().err().map(tracing::field::display);
            tracing::info!(image = %ours.request.name, error, "a pull ended");
            puller.cache.evict(puller.config.cache_size).await;
        });
        flight
    }
}
