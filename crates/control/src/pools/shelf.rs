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
use sandgate_model::{Image, Placement, PullPolicy, Resources, Sandbox, SandboxId, State, Tags};
use sandgate_store::Tally;
use tokio::time::Instant;

use super::POOL_OWNER;
use crate::{
    ImageAliases, Origin, Result, Settings, Site, StartRequest, images::in_full, request::digest,
    routing::Candidate, start::draft,
};

/// A machine that nobody takes is replaced within this time, so that it follows its image's tag.
const SHELF_LIFE: Duration = Duration::from_secs(3600);
/// Upkeep touches a pool's machines, so this long after the last gateway they end themselves.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

pub(crate) struct Shelf {
    /// Changes with all that makes its machines what they are, so that none outlives its configuration.
    pub(crate) fingerprint: String,
    pub(super) site: Arc<Site>,
    pub(super) resources: Resources,
    pub(super) launch: Launch,
    image: String,
    tags: Tags,
    /// A start has asked for such a machine, and the database has yet to hear of it.
    asked_for: AtomicBool,
    /// How many fills have failed in a row, and when the next may be tried.
    failures: Mutex<(u32, Instant)>,
}

impl Shelf {
    pub(super) fn new(
        pool: &str,
        named: Image,
        request: StartRequest,
        site: &Arc<Site>,
        settings: &Settings,
        images: &ImageAliases,
        node: &str,
    ) -> Result<Self> {
        let labels = [("pool".to_owned(), pool.to_owned())].into();
        let tags = Tags { experiment: Some(format!("pool:{pool}")), labels, ..Tags::default() };
        let request = StartRequest { origin: Origin::Image(named.clone()), tags, ..request };
        request.check()?;
        let mut spec = request.spec(None, settings)?;
        // A backend's own deadline for the machine must leave room for the life of whoever takes it.
        spec.max_lifetime += SHELF_LIFE;
        let image = images.resolve(named.clone());
        let node = site.capabilities.bound_to_node.then_some(node);
        let version = env!("CARGO_PKG_VERSION");
        let identity = (pool, &site.name, &site.settings, node, &image.reference, &spec, version);
        let fingerprint = hex::encode(digest(&identity));
        let launch = Launch {
            sandbox: SandboxId::random(),
            owner: Some(POOL_OWNER.into()),
            source: Source::Image(image),
            spec,
            startup_timeout: settings.startup_timeout_s.0,
        };
        Ok(Self {
            fingerprint,
            site: site.clone(),
            resources: site.backend.allocate(&launch)?,
            launch,
            image: named.reference,
            tags: request.tags,
            asked_for: AtomicBool::new(false),
            failures: Mutex::new((0, Instant::now())),
        })
    }

    pub(super) fn has_image(&self, site: &Site, launch: &Launch) -> bool {
        let (Source::Image(has), Source::Image(wanted)) = (&self.launch.source, &launch.source)
        else {
            return false;
        };
        self.site.name == site.name && in_full(&has.reference) == in_full(&wanted.reference)
    }

    /// Whether its machines are just what this launch would get, which is `resources`.
    pub(super) fn serves(&self, site: &Site, launch: &Launch, resources: &Resources) -> bool {
        let (warm, Source::Image(wanted)) = (&self.launch, &launch.source) else { return false };
        self.has_image(site, launch)
            && wanted.credentials.is_none()
            && wanted.pull != PullPolicy::Always
            // The SDKs ask for a disk ceiling unasked, so it keeps no start from a pool.
            && self.resources == Resources { disk: self.resources.disk, ..resources.clone() }
            && (warm.spec.network, warm.spec.own_kernel)
                == (launch.spec.network, launch.spec.own_kernel)
            && site.backend.interchangeable(warm, launch)
    }

    pub(crate) fn note_demand(&self) {
        self.asked_for.store(true, Relaxed);
    }

    pub(super) fn take_demand(&self) -> bool {
        self.asked_for.swap(false, Relaxed)
    }

    /// How many of its machines are starting or running.
    pub(super) fn held(&self, tallies: &[Tally]) -> u32 {
        self.count(tallies, State::Starting) + self.count(tallies, State::Running)
    }

    /// How many more to start. After a failure, one at a time.
    pub(super) fn lacking(&self, places: u32, tallies: &[Tally]) -> u32 {
        let lacking = places.saturating_sub(self.held(tallies));
        let starting = self.count(tallies, State::Starting) > 0;
        match *self.failures.lock() {
            _ if self.site.resting().is_some() => 0,
            (0, _) => lacking,
            (_, retry_at) if starting || retry_at > Instant::now() => 0,
            _ => lacking.min(1),
        }
    }

    pub(super) fn note_fill(&self, worked: bool) {
        let (failures, retry_at) = &mut *self.failures.lock();
        if worked {
            *failures = 0;
        } else if *retry_at <= Instant::now() {
            let backoff = Duration::from_secs(2u64.saturating_pow(*failures));
            (*failures, *retry_at) = (*failures + 1, Instant::now() + backoff.min(LONGEST_BACKOFF));
        }
    }

    /// One more sandbox for it, and where that is to start.
    pub(super) fn draft(&self) -> (Sandbox, Candidate) {
        let candidate = Candidate::new(&self.site, self.resources.clone(), "its pool is there");
        let placement = Placement { pool: Some(self.fingerprint.clone()), ..Placement::default() };
        let mut sandbox = draft(&self.launch, placement, &candidate);
        (sandbox.id, sandbox.tags, sandbox.image) =
            (SandboxId::random(), self.tags.clone(), self.image.clone());
        sandbox.spec.idle_timeout = IDLE_TIMEOUT;
        // Spread out, so that a pool is not empty once an hour.
        sandbox.spec.max_lifetime = SHELF_LIFE.mul_f64(rand::random_range(0.5..1.0));
        (sandbox, candidate)
    }

    fn count(&self, tallies: &[Tally], state: State) -> u32 {
        let own = |it: &&Tally| it.state == state && it.pool.as_ref() == Some(&self.fingerprint);
        tallies.iter().filter(own).map(|it| it.count).sum()
    }
}
