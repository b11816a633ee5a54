//! A pool's machines of one size.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use sandgate_backends::{Launch, Source};
use sandgate_model::{
    Image, Placement, PullPolicy, Resources, Sandbox, SandboxId, State, Tags,
    scheduling::{ImageAliases, POOL_OWNER, Tally, in_full},
};
use tokio::time::Instant;

use crate::{
    Result,
    backends::{Backends, ConfiguredBackend},
    digest::digest,
    now,
    scheduler::request::{Origin, StartRequest},
    settings::Settings,
};

/// A machine that nobody takes is replaced within this time, so that it follows its image's tag.
const MAX_AGE: Duration = Duration::from_secs(3600);
/// Each check counts as use of a pool's machine, so it ends itself this long after the last gateway has gone.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

pub(crate) struct PoolSizeClass {
    /// A hash of all that determines its machines, so that no machine outlives a change of the configuration.
    pub(crate) fingerprint: String,
    pub(crate) backend: Arc<ConfiguredBackend>,
    pub(crate) resources: Resources,
    pub(crate) launch: Launch,
    image: String,
    tags: Tags,
    /// A start has asked for such a machine since the demand was last written to the database.
    asked_for: AtomicBool,
    /// How many fills have failed in a row, and when the next may be tried.
    failures: Mutex<(u32, Instant)>,
}

impl PoolSizeClass {
    pub(super) fn new(
        pool: &str,
        named: Image,
        request: StartRequest,
        backend: &Arc<ConfiguredBackend>,
        backends: &Backends,
        settings: &Settings,
        images: &ImageAliases,
    ) -> Result<Self> {
        let labels = [("pool".to_owned(), pool.to_owned())].into();
        let tags = Tags { experiment: Some(format!("pool:{pool}")), labels, ..Tags::default() };
        let request = StartRequest { origin: Origin::Image(named.clone()), tags, ..request };
        request.check()?;
        let mut spec = request.spec(None, settings)?;
        // A backend's own deadline for the machine must leave room for the life of whoever takes it.
        spec.max_lifetime += MAX_AGE;
        let image = images.resolve(named.clone(), None);
        let node = backends.node_for(backend);
        let place = (&backends.deployment.id, &backend.name, backend.settings_digest, node);
        let source = (&image.reference, image.operator_login().map(|login| login.id()));
        let identity = (pool, place, source, &spec, env!("CARGO_PKG_VERSION"));
        let fingerprint = hex::encode(digest(&identity));
        let (id, source) = (SandboxId::random(), Source::Image(image));
        let launch = Launch {
            owner: Some(POOL_OWNER.into()),
            ..Launch::new(id, source, spec, settings.startup_timeout_s.0)
        };
        Ok(Self {
            fingerprint,
            backend: backend.clone(),
            resources: backend.driver.allocate(&launch)?,
            launch,
            image: named.reference,
            tags: request.tags,
            asked_for: AtomicBool::new(false),
            failures: Mutex::new((0, Instant::now())),
        })
    }

    pub(super) fn has_image(&self, backend: &ConfiguredBackend, launch: &Launch) -> bool {
        let (Source::Image(has), Source::Image(wanted)) = (&self.launch.source, &launch.source)
        else {
            return false;
        };
        self.backend.name == backend.name && in_full(&has.reference) == in_full(&wanted.reference)
    }

    /// Whether its machines are just what this launch would get, which is `resources`.
    pub(super) fn serves(
        &self,
        backend: &ConfiguredBackend,
        launch: &Launch,
        resources: &Resources,
    ) -> bool {
        let (warm, Source::Image(wanted)) = (&self.launch, &launch.source) else { return false };
        self.has_image(backend, launch)
            && matches!(&warm.source, Source::Image(has) if has.credentials == wanted.credentials)
            && wanted.pull != PullPolicy::Always
            // Some SDKs always send a limit on disk, so that limit keeps no start from a pool.
            && self.resources == Resources { disk: self.resources.disk, ..resources.clone() }
            && (warm.spec.network, warm.spec.own_kernel)
                == (launch.spec.network, launch.spec.own_kernel)
            && backend.driver.interchangeable(warm, launch)
    }

    pub(crate) fn note_demand(&self) {
        self.asked_for.store(true, Relaxed);
    }

    pub(crate) fn take_demand(&self) -> bool {
        self.asked_for.swap(false, Relaxed)
    }

    /// How many of its machines are starting or running.
    pub(crate) fn held(&self, tallies: &[Tally]) -> u32 {
        self.count(tallies, State::Starting) + self.count(tallies, State::Running)
    }

    /// How many more to start. After a failure, one at a time.
    pub(crate) fn lacking(&self, places: u32, tallies: &[Tally]) -> u32 {
        let lacking = places.saturating_sub(self.held(tallies));
        let starting = self.count(tallies, State::Starting) > 0;
        match *self.failures.lock() {
            _ if self.backend.resting().is_some() => 0,
            (0, _) => lacking,
            (_, retry_at) if starting || retry_at > Instant::now() => 0,
            _ => lacking.min(1),
        }
    }

    pub(crate) fn note_fill(&self, worked: bool) {
        let (failures, retry_at) = &mut *self.failures.lock();
        if worked {
            *failures = 0;
        } else if *retry_at <= Instant::now() {
            let backoff = Duration::from_secs(2u64.saturating_pow(*failures));
            (*failures, *retry_at) = (*failures + 1, Instant::now() + backoff.min(LONGEST_BACKOFF));
        }
    }

    /// The record of one more sandbox for the pool.
    pub(crate) fn draft(&self) -> Sandbox {
        let placement = Placement { pool: Some(self.fingerprint.clone()), ..Placement::default() };
        let mut sandbox =
            Sandbox::new(SandboxId::random(), self.launch.spec.clone(), placement, now());
        (sandbox.owner, sandbox.tags, sandbox.image) =
            (self.launch.owner.clone(), self.tags.clone(), self.image.clone());
        sandbox.spec.idle_timeout = IDLE_TIMEOUT;
        // Spread out, so that a pool is not empty once an hour.
        sandbox.spec.max_lifetime = MAX_AGE.mul_f64(rand::random_range(0.5..1.0));
        sandbox
    }

    fn count(&self, tallies: &[Tally], state: State) -> u32 {
        let own = |it: &&Tally| it.state == state && it.pool.as_ref() == Some(&self.fingerprint);
        tallies.iter().filter(own).map(|it| it.count).sum()
    }
}
