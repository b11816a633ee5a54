//! From a request to a record that is not yet stored, and the backends that could take it.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_backends::{Launch, Progress, Source};
use sandgate_model::{
    Image, Keeps, Placement, Resources, Sandbox, Snapshot, SnapshotId, Verdict,
    scheduling::{ImageAliases, Policy, Routing, RoutingQuery},
};
use sandgate_store::Store;

use super::{
    pools::{PoolSizeClass, Pools},
    request::{Origin, StartRequest, pause_keeping},
};
use crate::{
    Error, Result,
    auth::Caller,
    backends::{Backends, ConfiguredBackend},
    now,
    settings::Settings,
};

/// A backend that takes longer to say whether it has an image keeps its rank.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Planner {
    store: Store,
    backends: Arc<Backends>,
    routing: Routing,
    pools: Arc<Pools>,
    aliases: Arc<ImageAliases>,
    settings: Arc<Settings>,
}

pub(crate) struct Plan {
    pub(crate) sandbox: Sandbox,
    pub(crate) launch: Launch,
    /// Best first, and never empty.
    pub(crate) candidates: Vec<Candidate>,
}

/// A backend that can serve a start, with the size that it would give.
#[derive(Clone, new)]
pub(crate) struct Candidate {
    pub(crate) backend: Arc<ConfiguredBackend>,
    pub(crate) resources: Resources,
    /// Goes into the sandbox's route if this candidate is chosen.
    #[new(into)]
    pub(crate) why: String,
    /// The pool that keeps such machines.
    #[new(default)]
    pub(crate) pool: Option<Arc<PoolSizeClass>>,
    /// This start has had a machine there before.
    #[new(default)]
    pub(crate) was_tried: bool,
}

/// The candidates that are not resting, or else all of them.
pub(crate) fn not_resting(candidates: &[Candidate]) -> Vec<Candidate> {
    let usable =
        Vec::from_iter(candidates.iter().filter(|it| it.backend.resting().is_none()).cloned());
    if usable.is_empty() { candidates.to_vec() } else { usable }
}

pub(crate) async fn find_snapshot(
    store: &Store,
    caller: &Caller,
    id: &SnapshotId,
) -> Result<Snapshot> {
    let visible = store.snapshot(id).await?.filter(|it| caller.sees(it.owner.as_deref()));
    visible.ok_or_else(|| Error::not_found("snapshot", id))
}

impl Planner {
    /// Fetches an image ahead of starts of this `size`, with the operator's login if there is one.
    pub async fn prepare_image(
        &self,
        backend: &ConfiguredBackend,
        image: Image,
        size: &StartRequest,
        progress: &Progress,
    ) -> Result<()> {
        let size = size.spec(None, &self.settings)?.resources;
        let image = self.aliases.resolve(Image { vouched: true, ..image }, None);
        Ok(backend.driver.prepare(&image, &size, progress).await?)
    }

    pub(crate) async fn plan(&self, caller: &Caller, request: &StartRequest) -> Result<Plan> {
        request.check()?;
        let mut pinned = request.backend.clone();
        let (source, image, inherited) = match &request.origin {
            Origin::Image(image) => {
                let named = image.reference.trim().to_owned();
                let image = self.aliases.resolve(caller.vouch_for(image.clone()), caller.scope());
                (Source::Image(image), named, None)
            }
            Origin::Snapshot(id) => {
                let snapshot = find_snapshot(&self.store, caller, id).await?;
                let holder = &self.backends.at(&snapshot.backend, snapshot.node.as_deref())?.name;
                if pinned.get_or_insert_with(|| holder.clone()) != holder {
                    return Err(Error::invalid(
                        "backend",
                        format!("the snapshot is on `{holder}`"),
                    ));
                }
                (Source::Snapshot(snapshot.handle), snapshot.image, Some(snapshot.spec))
            }
        };
        let launch = Launch {
            sandbox: request.sandbox_id(caller),
            owner: caller.key().map(String::from),
            source,
            spec: request.spec(inherited.as_ref(), &self.settings)?,
            startup_timeout: request.startup_timeout.unwrap_or(self.settings.startup_timeout_s.0),
        };
        let mut placement = Placement::default();
        let candidates =
            self.candidates(request, pinned.as_deref(), &image, &launch, &mut placement)?;
        let candidates = self.rank(candidates, &launch, &mut placement).await;
        let sandbox = Sandbox {
            owner: launch.owner.clone(),
            tags: request.tags.clone(),
            image: request.image_name.clone().unwrap_or(image),
            terms: request.terms.clone(),
            keep_stopped_for: request
                .keep_stopped_for
                .map(|it| it.min(self.settings.retention_s.0)),
            request_digest: request.digest(),
            ..Sandbox::new(launch.sandbox.clone(), launch.spec.clone(), placement, now())
        };
        Ok(Plan { sandbox, launch, candidates })
    }

    /// Fails if there is none. Notes in `placement` why the other backends are left out.
    fn candidates(
        &self,
        request: &StartRequest,
        pinned: Option<&str>,
        image: &str,
        launch: &Launch,
        placement: &mut Placement,
    ) -> Result<Vec<Candidate>> {
        let why = match (pinned, self.routing.policy) {
            (Some(_), _) => "the start is pinned to it",
            (None, Policy::Ordered) => "the first in order that could take it",
            (None, Policy::Cheapest) => "the cheapest that could take it",
            (None, Policy::Fastest) => "the fastest of late that could take it",
        };
        let mut images = Vec::from_iter([image].into_iter().chain(request.image_name.as_deref()));
        if let Source::Image(resolved) = &launch.source {
            images.push(&resolved.reference);
        }
        pinned.map(|name| self.backends.named(name)).transpose()?;
        let (experiment, key) = (request.tags.experiment.as_deref(), launch.owner.as_deref());
        let start = RoutingQuery { images, experiment, key, pinned };
        let all = Vec::from_iter(self.backends.all().iter().map(|it| (it.name.as_str(), it.paid)));
        let least = if request.pause_keeps_processes { Keeps::Processes } else { Keeps::Files };

        let mut candidates = Vec::new();
        for name in self.routing.allowed(&all, &start, placement) {
            let backend = self.backends.named(name)?;
            let allocated = match backend.capabilities.pause < Some(least) {
                true if request.terms.pause_at_deadline => {
                    Err(format!("it cannot {}", pause_keeping(least)))
                }
                _ => match backend.driver.refusal(launch) {
                    Some(refusal) => Err(refusal),
                    None => backend.driver.allocate(launch).map_err(|refusal| refusal.message),
                },
            };
            let unable = |cause| placement.note(name, Verdict::Unable, cause);
            let Ok(resources) = allocated.map_err(unable) else { continue };
            let pool = self.pools.serving(backend, launch, &resources);
            let why = match (self.pools.have_image(backend, launch), &pool) {
                (false, _) => why.to_owned(),
                (true, Some(_)) => format!("{why}; its pool was empty"),
                (true, None) => {
                    format!("{why}; its pool of this image differs in size, network or login")
                }
            };
            candidates.push(Candidate { pool, ..Candidate::new(backend.clone(), resources, why) });
        }
        if candidates.is_empty() {
            let causes =
                placement.route.iter().map(|it| format!("backend `{}`: {}", it.backend, it.detail));
            return Err(Error::Invalid(Vec::from_iter(causes).join("; ")));
        }
        Ok(candidates)
    }

    async fn rank(
        &self,
        mut all: Vec<Candidate>,
        launch: &Launch,
        placement: &mut Placement,
    ) -> Vec<Candidate> {
        if all.len() == 1 {
            return all;
        }
        match self.routing.policy {
            Policy::Ordered => {}
            Policy::Cheapest => all.sort_by_key(|it| it.backend.price.rate(&it.resources)),
            // A backend that has not been measured lately comes first, which is how it gets measured.
            Policy::Fastest => {
                all.sort_by_cached_key(|it| (it.pool.is_none(), it.backend.start_time()))
            }
        }
        // The backends that must build the image go behind the first that need not. Later ones are not
        // asked, so a start that stays on the first backend waits for no other.
        for ready in 0..all.len() {
            let must_build = all[ready].backend.driver.must_build(launch);
            if tokio::time::timeout(LOOKUP_TIMEOUT, must_build).await != Ok(true) {
                for Candidate { backend, .. } in &all[..ready] {
                    placement.note(
                        &backend.name,
                        Verdict::MustBuild,
                        "it would have to build the image",
                    );
                }
                all[..=ready].rotate_right(1);
                break;
            }
        }
        let resting = Vec::from_iter(
            all.iter().filter_map(|it| Some((&it.backend.name, it.backend.resting()?))),
        );
        for (name, cause) in resting.iter().filter(|_| resting.len() < all.len()) {
            placement.note(name, Verdict::Resting, cause);
        }
        all
    }
}
