//! From a request to a record that is not yet stored, and the backends that could take it.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_backends::{Launch, Progress};
use sandgate_link::calls::Env;
use sandgate_model::{
    Image, Keeps, Placement, Resources, Sandbox, Snapshot, Verdict,
    scheduling::{Policy, Routing, RoutingQuery},
};

use super::{
    origin::{Origins, Resolved},
    pools::{PoolSizeClass, Pools},
    request::{StartRequest, pause_keeping},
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
    origins: Arc<Origins>,
    backends: Arc<Backends>,
    routing: Routing,
    pools: Arc<Pools>,
    settings: Arc<Settings>,
}

pub(crate) struct Plan {
    pub(crate) sandbox: Sandbox,
    pub(crate) launch: Launch,
    /// The snapshot to start from, which decides the launch's source on each backend.
    pub(crate) snapshot: Option<Snapshot>,
    /// The caller's variables, over those of the snapshot.
    pub(crate) env: Env,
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
        let image = self.origins.operators(image);
        Ok(backend.driver.prepare(&image, &size, progress).await?)
    }

    pub(crate) async fn plan(&self, caller: &Caller, request: &StartRequest) -> Result<Plan> {
        request.check()?;
        let origin = self.origins.resolve(caller, request).await?;
        let launch = Launch {
            sandbox: request.sandbox_id(caller),
            owner: caller.key().map(String::from),
            source: origin.source.clone(),
            spec: request.spec(origin.spec.as_ref(), &self.settings)?,
            startup_timeout: request.startup_timeout.unwrap_or(self.settings.startup_timeout_s.0),
            base_image: Some(origin.base_image.clone()),
            for_build: request.build.is_for_dockerfile,
        };
        let image = request.image_name.clone().unwrap_or_else(|| origin.image.clone());
        let mut placement = Placement {
            snapshot: origin.snapshot.as_ref().map(|it| it.id.clone()),
            base_image: launch.base_image.clone().filter(|base| *base != image),
            ..Placement::default()
        };
        let candidates = self.candidates(request, &origin, &launch, &mut placement)?;
        let candidates =
            self.rank(candidates, origin.preferred.as_ref(), &launch, &mut placement).await;
        let sandbox = Sandbox {
            owner: launch.owner.clone(),
            tags: request.tags.clone(),
            image,
            terms: request.terms.clone(),
            keep_stopped_for: request
                .keep_stopped_for
                .map(|it| it.min(self.settings.retention_s.0)),
            request_digest: request.digest(),
            ..Sandbox::new(launch.sandbox.clone(), launch.spec.clone(), placement, now())
        };
        let env = origin.variables.into_iter().chain(request.env.clone()).collect();
        Ok(Plan { sandbox, launch, snapshot: origin.snapshot, env, candidates })
    }

    /// Fails if there is none. Notes in `placement` why the other backends are left out.
    fn candidates(
        &self,
        request: &StartRequest,
        origin: &Resolved,
        launch: &Launch,
        placement: &mut Placement,
    ) -> Result<Vec<Candidate>> {
        let pinned = origin.pinned.as_deref();
        let why = match (pinned, self.routing.policy) {
            (Some(_), _) => "the start is pinned to it",
            (None, Policy::Ordered) => "the first in order that could take it",
            (None, Policy::Cheapest) => "the cheapest that could take it",
            (None, Policy::Fastest) => "the fastest of late that could take it",
        };
        let names = [&origin.image, &origin.base_image].into_iter().chain(&request.image_name);
        let images = Vec::from_iter(names.map(String::as_str));
        pinned.map(|name| self.backends.named(name)).transpose()?;
        let (experiment, key) = (request.tags.experiment.as_deref(), launch.owner.as_deref());
        let start = RoutingQuery { images, experiment, key, pinned };
        let all = Vec::from_iter(self.backends.all().iter().map(|it| (it.name.as_str(), it.paid)));
        let least = if request.pause_keeps_processes { Keeps::Processes } else { Keeps::Files };

        let mut allowed = self.routing.allowed(&all, &start, placement);
        // A snapshot may always start where it was made, as if the start were pinned there.
        let preferred = origin.preferred.as_deref().filter(|_| pinned.is_none());
        if let Some(holder) = preferred.filter(|it| !allowed.contains(it)) {
            placement.route.retain(|it| it.backend != holder);
            allowed.extend(self.routing.allowed(
                &all,
                &RoutingQuery { pinned: preferred, ..start },
                placement,
            ));
        }

        let mut candidates = Vec::new();
        for name in allowed {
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
                _ if preferred == Some(name) => "the snapshot was made there".to_owned(),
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
        preferred: Option<&String>,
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
        all.sort_by_key(|it| Some(&it.backend.name) != preferred);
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
