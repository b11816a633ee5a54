//! Warm pools: machines that run before anybody has asked for them.
//!
//! Each is an ordinary sandbox of [`POOL_OWNER`], so it is metered, capped and swept like any other.
//! It is made as for a key with no login and no profile, and no call is let into it. A start that
//! matches ends it and takes over its machine, in the transaction that admits the start.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sandgate_backends::{Launch, Source};
use sandgate_link::calls::Env;
use sandgate_model::{
    ByteSize, EndReason, Image, Placement, PullPolicy, Resources, Sandbox, SandboxId, State, Tags,
};
use sandgate_store::Tally;
use serde::Deserialize;
use tokio::time::Instant;

use crate::{
    Control, Error, Filter, ImageAliases, Origin, Page, Result, Settings, Site, StartRequest,
    images::in_full, journey::Work, request::digest, room::lines, routing::Candidate, start::draft,
};

/// No stored key can have this name.
pub(crate) const POOL_OWNER: &str = "(pool)";
const MAX_SIZE: u32 = 1000;
/// A machine that nobody takes is replaced within this time, so that it follows its image's tag.
const SHELF_LIFE: Duration = Duration::from_secs(3600);
/// Upkeep touches a pool's machines, so this long after the last gateway they end themselves.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

/// A `[[pools]]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolConfig {
    name: Option<String>,
    pub backend: String,
    image: String,
    size: u32,
    cpus: Option<f64>,
    memory: Option<ByteSize>,
    network: Option<bool>,
}

pub(crate) struct Pools(Vec<Arc<Pool>>);

struct Pool {
    name: String,
    /// Changes with all that makes its machines what they are, so that none outlives its configuration.
    fingerprint: String,
    size: u32,
    image: String,
    launch: Launch,
    candidate: Candidate,
    /// How many fills have failed in a row, and when the next may be tried.
    failures: Mutex<(u32, Instant)>,
}

impl Pools {
    pub(crate) fn new(
        configs: Vec<PoolConfig>,
        sites: &[Arc<Site>],
        settings: &Settings,
        images: &ImageAliases,
        node: &str,
    ) -> Result<Self> {
        let mut pools = Vec::<Arc<Pool>>::new();
        for config in configs {
            // The command line can narrow the backends.
            let Some(site) = sites.iter().find(|site| site.name == config.backend) else {
                continue;
            };
            let name = config
                .name
                .clone()
                .unwrap_or_else(|| format!("{}/{}", site.name, config.image.trim()));
            let refuse = |cause: &dyn std::fmt::Display| {
                Error::invalid(&format!("the pool `{name}`"), cause)
            };
            if pools.iter().any(|pool| pool.name == name) {
                return Err(refuse(&"there are two; give each a `name`"));
            }
            let neighbours = pools.iter().filter(|pool| pool.candidate.site.name == site.name);
            let room =
                site.max_sandboxes.map(|cap| cap - neighbours.map(|pool| pool.size).sum::<u32>());
            let most = room.unwrap_or(MAX_SIZE).min(MAX_SIZE);
            if config.size > most {
                return Err(refuse(&format_args!("`size` can be {most} at most on this backend")));
            }
            let pool = Pool::new(name.clone(), config, site, settings, images, node);
            pools.push(pool.map_err(|error| refuse(&error))?.into());
        }
        Ok(Self(pools))
    }

    /// The fingerprint of the pool whose machines are just what this launch would get.
    pub(crate) fn serving(
        &self,
        site: &Site,
        launch: &Launch,
        resources: &Resources,
    ) -> Option<String> {
        let Source::Image(image) = &launch.source else { return None };
        if image.credentials.is_some() || image.pull == PullPolicy::Always {
            return None;
        }
        let serves = |pool: &&Arc<Pool>| {
            let (has, warm) = (&pool.candidate.resources, &pool.launch);
            // The SDKs ask for a disk ceiling unasked, so it keeps no start from a pool.
            pool.candidate.site.name == site.name
                && *has == Resources { disk: has.disk, ..resources.clone() }
                && (warm.spec.network, warm.spec.own_kernel)
                    == (launch.spec.network, launch.spec.own_kernel)
                && matches!(&warm.source, Source::Image(it) if in_full(&it.reference) == in_full(&image.reference))
                && site.backend.interchangeable(warm, launch)
        };
        self.0.iter().find(serves).map(|pool| pool.fingerprint.clone())
    }
}

impl Pool {
    fn new(
        name: String,
        config: PoolConfig,
        site: &Arc<Site>,
        settings: &Settings,
        images: &ImageAliases,
        node: &str,
    ) -> Result<Self> {
        let PoolConfig { size, cpus, memory, network, .. } = config;
        let named = Image { reference: config.image.trim().to_owned(), ..Image::default() };
        let origin = Origin::Image(named.clone());
        let request =
            StartRequest { origin, cpus, memory, network, tags: tags(&name), ..Default::default() };
        request.check()?;
        let mut spec = request.spec(None, settings)?;
        // A backend's own deadline for the machine must leave room for the life of whoever takes it.
        spec.max_lifetime += SHELF_LIFE;
        let image = images.resolve(named.clone());
        let node = site.capabilities.bound_to_node.then_some(node);
        let version = env!("CARGO_PKG_VERSION");
        let identity = (&name, &site.name, &site.settings, node, &image.reference, &spec, version);
        let fingerprint = hex::encode(digest(&identity));
        let launch = Launch {
            sandbox: SandboxId::random(),
            owner: Some(POOL_OWNER.into()),
            source: Source::Image(image),
            spec,
            startup_timeout: settings.startup_timeout_s.0,
        };
        let candidate = Candidate::new(site, site.backend.allocate(&launch)?, "its pool is there");
        let failures = Mutex::new((0, Instant::now()));
        Ok(Self { name, fingerprint, size, image: named.reference, launch, candidate, failures })
    }

    /// How many more to start. After a failure, one at a time.
    fn lacking(&self, tallies: &[Tally]) -> u32 {
        let own =
            |it: &&Tally| it.pool.as_ref() == Some(&self.fingerprint) && !it.state.has_ended();
        let lacking = self.size.saturating_sub(tallies.iter().filter(own).map(|it| it.count).sum());
        let starting = tallies.iter().filter(own).any(|it| it.state == State::Starting);
        match *self.failures.lock() {
            _ if self.candidate.site.resting().is_some() => 0,
            (0, _) => lacking,
            (_, retry_at) if starting || retry_at > Instant::now() => 0,
            _ => lacking.min(1),
        }
    }

    fn note_fill(&self, worked: bool) {
        let (failures, retry_at) = &mut *self.failures.lock();
        if worked {
            *failures = 0;
        } else if *retry_at <= Instant::now() {
            let backoff = Duration::from_secs(2u64.saturating_pow(*failures));
            (*failures, *retry_at) = (*failures + 1, Instant::now() + backoff.min(LONGEST_BACKOFF));
        }
    }

    fn draft(&self) -> Sandbox {
        let placement = Placement { pool: Some(self.fingerprint.clone()), ..Placement::default() };
        let mut sandbox = draft(&self.launch, placement, &self.candidate);
        (sandbox.id, sandbox.tags, sandbox.image) =
            (SandboxId::random(), tags(&self.name), self.image.clone());
        sandbox.spec.idle_timeout = IDLE_TIMEOUT;
        // Spread out, so that a pool is not empty once an hour.
        sandbox.spec.max_lifetime = SHELF_LIFE.mul_f64(rand::random_range(0.5..1.0));
        sandbox
    }
}

fn tags(name: &str) -> Tags {
    let labels = [("pool".to_owned(), name.to_owned())].into();
    Tags { experiment: Some(format!("pool:{name}")), labels, ..Tags::default() }
}

impl Control {
    pub(crate) async fn fill_pools(self: Arc<Self>) -> Result<()> {
        if self.pools.0.is_empty() {
            return Ok(());
        }
        let tallies = self.store.tallies().await?;
        self.make_way(&tallies).await?;
        for pool in &self.pools.0 {
            for _ in 0..pool.lacking(&tallies) {
                let pool = pool.clone();
                if !self.detached(|control| control.add_to_pool(pool)).await? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// False if the pool is full, or there is no room or money for more. A pool never queues.
    async fn add_to_pool(self: Arc<Self>, pool: Arc<Pool>) -> Result<bool> {
        let mut transaction = self.store.begin().await?;
        let tallies = transaction.tallies().await?;
        let backend = &pool.candidate.site.name;
        let mut room = self.room(&tallies);
        room.serve(&lines(&tallies));
        if pool.lacking(&tallies) == 0 || !room.on_backend(backend) {
            return Ok(false);
        }
        let mut sandbox = pool.draft();
        self.start_on(&mut sandbox, &pool.candidate);
        // Its own id stays with the record of its idle time; the machine's goes to whoever takes it.
        sandbox.placement.machine = Some(SandboxId::random());
        match transaction.insert(&sandbox).await.map_err(Error::from) {
            Err(Error::OverBudget(_)) => return Ok(false),
            inserted => inserted?,
        };
        transaction.commit().await?;

        let id = sandbox.id.clone();
        let admitted = crate::admission::Admitted { sandbox, heir_of: None };
        let work = Work::Create { launch: pool.launch.clone().into(), env: Env::new() };
        let done = self.boot_in_background(admitted, vec![pool.candidate.clone()], work);
        let control = self.clone();
        tokio::spawn(async move {
            done.cancelled().await;
            pool.note_fill(control.load(&id).await.is_ok_and(|it| it.state != State::Failed));
        });
        Ok(true)
    }

    /// Gives up pooled machines on a full backend for the queued starts that lack only room.
    async fn make_way(self: &Arc<Self>, tallies: &[Tally]) -> Result<()> {
        let queue = lines(tallies);
        if queue.is_empty() {
            return Ok(());
        }
        let served = |kept: &[Tally]| self.room(kept).serve(&lines(kept)).iter().sum::<u32>();
        // Machines that are being removed are room already made.
        let mut kept = Vec::from_iter(tallies.iter().filter(|it| !it.state.has_ended()).cloned());
        for position in 0..kept.len() {
            let (Some(pool), state) = (kept[position].pool.clone(), kept[position].state) else {
                continue;
            };
            let (before, count) = (served(&kept), std::mem::take(&mut kept[position].count));
            let needed = served(&kept).saturating_sub(before).min(count);
            kept[position].count = count - needed;
            if needed > 0 {
                let pooled = self.pooled().await?;
                let alike = pooled
                    .iter()
                    .filter(|it| it.state == state && it.placement.pool.as_ref() == Some(&pool));
                for sandbox in alike.take(needed as usize) {
                    self.retire_pooled(sandbox, "a queued start needed its room").await?;
                }
            }
        }
        Ok(())
    }

    /// Ends what pools hold that have been changed, made smaller or removed.
    pub(crate) async fn trim_pools(self: Arc<Self>) -> Result<()> {
        let mut wanted: HashMap<_, _> =
            self.pools.0.iter().map(|pool| (&pool.fingerprint, pool.size)).collect();
        let pooled = self.pooled().await?;
        for sandbox in pooled.iter().rev() {
            match sandbox.placement.pool.as_ref().and_then(|pool| wanted.get_mut(pool)) {
                Some(places) if *places > 0 => *places -= 1,
                _ => self.retire_pooled(sandbox, "its pool no longer needs it").await?,
            }
        }
        Ok(())
    }

    /// Those that this gateway can reach, newest first.
    async fn pooled(&self) -> Result<Vec<Sandbox>> {
        let states = vec![State::Starting, State::Running];
        let filter = Filter { owner: Some(POOL_OWNER.into()), states, ..Filter::default() };
        let mut pooled = self.store.sandboxes(&filter, &Page::ALL).await?;
        pooled.retain(|sandbox| self.site_of(sandbox).is_ok());
        Ok(pooled)
    }

    async fn retire_pooled(self: &Arc<Self>, sandbox: &Sandbox, why: &str) -> Result<()> {
        self.end_soon(&sandbox.id, EndReason::Requested, why, |_| true).await
    }
}
