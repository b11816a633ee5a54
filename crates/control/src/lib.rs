//! The gateway's logic, which knows neither HTTP nor any one backend. Each module is a part, and
//! [`Control`] wires them together. `docs/architecture.md` says which part may use which.
//!
//! Every public operation takes a [`Caller`], which only [`Keys::authenticate`] makes, or a [`Ticket`].
#![expect(clippy::too_many_arguments, reason = "a part's constructor takes each part that it uses")]
#![expect(clippy::redundant_field_names, reason = "the constructors that `derive(new)` writes")]

mod auth;
mod backends;
mod background_jobs;
mod billing;
mod digest;
mod error;
mod images;
mod lifecycle;
mod links;
mod metering;
mod retry;
mod sandbox;
mod scheduler;
mod settings;
mod tasks;

use std::sync::Arc;

use auth::Sealer;
pub use auth::{Caller, Grant, Keys, Ticket, Tokens, create_key};
pub use backends::{Backends, ConfiguredBackend};
pub use background_jobs::BackgroundJobs;
pub use billing::{Budgets, Failures, Period, Receipt, Usage};
pub use error::Error;
use images::{BuildCache, Builder, StepRunner};
pub use images::{
    BuildEvent, BuildStep, CacheUse, Catalogue, Commits, DockerfileBuild, DockerfileBuilds, Entry,
    EntryKind, Fork, Forks, LineKind, LogLine, Recipe, Snapshots, TemplateBuilds, Templates,
};
use lifecycle::{
    AttemptContext, Connections, DatabaseMonitor, Launcher, Machines, NodeMonitor, PendingStarts,
    PoolKeeper, Reconciler,
};
pub use lifecycle::{Deadlines, Pauses, Records, Starts, Stops};
use links::Links;
use metering::Recorder;
pub use metering::{Metrics, time_in_sandboxes};
use sandbox::Client;
pub use sandbox::{Command, Handle, Port, Sandboxes, SessionCommand, Upload};
pub use sandgate_backends::{Capabilities, ErrorKind};
pub use sandgate_link::calls::Program;
use sandgate_model::{
    ByteSize, StorageRegistry,
    scheduling::{Caps, ImageAliases, KeyLimits, Routing},
};
pub use sandgate_store::{
    Commit, CostRow, Cursor, Dimension, Filter, Group, Histogram, Interval, Page, PastOperation,
};
use sandgate_store::{Deployment, Store};
use scheduler::{Admission, Origins, Pools, Queue, Quotas, StoredImages};
pub use scheduler::{Origin, Planner, PoolConfig, StartRequest};
pub use settings::{BuildSettings, Settings};
use tasks::Tasks;

pub type Result<T> = std::result::Result<T, Error>;

pub struct Setup {
    pub store: Store,
    pub deployment: Deployment,
    /// In the order in which they are tried.
    pub backends: Vec<ConfiguredBackend>,
    pub routing: Routing,
    pub key_limits: KeyLimits,
    pub pools: Vec<PoolConfig>,
    /// The CPUs and memory that SDKs ask for when their user names none. Pools serve these sizes too.
    pub sdk_default_sizes: Vec<(f64, ByteSize)>,
    pub settings: Settings,
    pub builds: BuildSettings,
    pub images: ImageAliases,
    pub storage: Option<Arc<StorageRegistry>>,
    /// Names this gateway's data folder, if one of its backends is bound to it.
    pub node: Option<String>,
    /// An admin key that is never stored, for deployments where nobody can run `keys create`.
    pub admin_key: Option<String>,
    /// Demands a key even if none was ever made.
    pub always_need_key: bool,
    /// Sandboxes' tokens and the key for snapshots' variables are made from it, so replicas must share it.
    pub token_secret: String,
}

pub struct Control {
    pub settings: Arc<Settings>,
    pub keys: Arc<Keys>,
    pub tokens: Arc<Tokens>,
    pub backends: Arc<Backends>,
    pub metrics: Arc<Metrics>,
    pub planner: Arc<Planner>,
    pub records: Arc<Records>,
    pub starts: Arc<Starts>,
    pub stops: Arc<Stops>,
    pub pauses: Arc<Pauses>,
    pub deadlines: Arc<Deadlines>,
    pub sandboxes: Arc<Sandboxes>,
    pub snapshots: Arc<Snapshots>,
    pub forks: Arc<Forks>,
    pub commits: Arc<Commits>,
    pub templates: Arc<Templates>,
    pub template_builds: Arc<TemplateBuilds>,
    pub dockerfile_builds: Arc<DockerfileBuilds>,
    pub catalogue: Arc<Catalogue>,
    pub budgets: Arc<Budgets>,
    pub usage: Arc<Usage>,
    pub jobs: Arc<BackgroundJobs>,
}

/// `part!(Name: a, b)` makes a shared `Name` that is given `a` and `b`.
macro_rules! part {
    ($name:ident: $($uses:ident),*) => { Arc::new($name::new($($uses.clone()),*)) };
}

impl Control {
    #[rustfmt::skip]
    pub async fn new(setup: Setup) -> Result<Self> {
        let Setup { store, routing, storage, .. } = setup;
        let (settings, aliases, tasks) = (Arc::new(setup.settings), Arc::new(setup.images), Tasks::default());
        let (limits, build_settings) = (settings.lifecycle_limits(), Arc::new(setup.builds));

        let keys = Arc::new(Keys::load(store.clone(), setup.admin_key.as_deref(), setup.always_need_key).await?);
        let tokens = Arc::new(Tokens::new(&setup.deployment.id, &setup.token_secret));
        let sealer = Arc::new(Sealer::new(&setup.token_secret));
        let backends = Arc::new(Backends::new(setup.backends, setup.node, setup.deployment));
        let metrics = part!(Metrics: store);
        let recorder = part!(Recorder: store, metrics);
        let links = part!(Links: backends);

        let pools = Arc::new(Pools::new(setup.pools, &setup.sdk_default_sizes, &backends, &settings, &aliases)?);
        let backend_caps = backends.all().iter().filter_map(|it| Some((it.name.clone(), it.max_sandboxes?)));
        let caps = Arc::new(Caps { keys: setup.key_limits, backends: backend_caps.collect() });
        let stored = part!(StoredImages: store, backends, storage, sealer);
        let origins = part!(Origins: store, backends, aliases, stored);
        let planner = part!(Planner: origins, backends, routing, pools, settings);
        let admission = part!(Admission: store, backends, caps, limits);
        let queue = part!(Queue: store, caps);
        let quotas = part!(Quotas: store, caps);

        let database = Arc::new(DatabaseMonitor::new());
        let pending = part!(PendingStarts: store);
        let records = part!(Records: store, backends, links, pending, database, limits);
        let machines = part!(Machines: records, backends, links, pending, quotas, recorder, tasks);
        let connections = part!(Connections: store, records, machines, links, settings);
        let context = part!(AttemptContext: admission, queue, backends, stored, links, recorder, settings, tasks);
        let launcher = part!(Launcher: context, pending, records, machines, links, settings, tasks);
        let stops = part!(Stops: records, machines, connections, recorder, tasks);
        let starts = part!(Starts: planner, admission, quotas, launcher, records, stops, tasks);
        let pauses = part!(Pauses: records, machines, backends, admission, launcher, tasks);
        let deadlines = part!(Deadlines: records, machines, connections, pauses, recorder, settings, tasks);
        let reconciler = part!(Reconciler: store, backends, links, machines, connections, pending, database);
        let nodes = part!(NodeMonitor: store, backends, records, database, settings);
        let pool_keeper = part!(PoolKeeper: store, backends, pools, caps, admission, launcher, machines, connections, tasks);

        let client = part!(Client: connections, keys, recorder, settings);
        let sandboxes = part!(Sandboxes: client, records, links, deadlines, keys);

        let snapshots = part!(Snapshots: store, backends, stored, records, machines, quotas, recorder, tasks);
        let forks = part!(Forks: records, snapshots, starts, recorder, settings, tasks);
        let commits = part!(Commits: store, backends, stored, records, snapshots, recorder, tasks);
        let templates = part!(Templates: store, records, snapshots, aliases, settings);
        let build_cache = part!(BuildCache: store, backends, build_settings);
        let runner = part!(StepRunner: records, starts, stops, sandboxes, snapshots, build_settings, tasks);
        let builder = part!(Builder: backends, planner, stored, snapshots, build_cache, runner, tasks);
        let template_builds = part!(TemplateBuilds: store, builder, templates, quotas, tasks);
        let dockerfile_builds = part!(DockerfileBuilds: builder, templates, quotas, build_settings, tasks);
        let catalogue = part!(Catalogue: store, keys, backends, aliases, snapshots, templates, build_cache);

        let budgets = part!(Budgets: store, keys, backends, machines);
        let usage = part!(Usage: store, records, connections, recorder, settings);

        let jobs = part!(BackgroundJobs: tasks, keys, backends, recorder, queue, database, pending, reconciler,
            nodes, pool_keeper, snapshots, templates, build_cache, budgets, usage);
        Ok(Self {
            settings, keys, tokens, backends, metrics, planner, records, starts, stops, pauses, deadlines,
            sandboxes, snapshots, forks, commits, templates, template_builds, dockerfile_builds, catalogue,
            budgets, usage, jobs,
        })
    }
}

/// The time, to the millisecond that the ledger keeps.
fn now() -> jiff::Timestamp {
    let now = jiff::Timestamp::now();
    now.round(jiff::Unit::Millisecond).unwrap_or(now)
}
