//! Everything the gateway decides. It knows neither HTTP nor any one backend.
//!
//! The store holds the truth about each sandbox, and the agent holds its sessions and results, so any
//! replica can serve any call. What is kept here is a cache of links, which a broken link refreshes.
//!
//! Every public operation takes a [`Caller`], which only [`Control::authenticate`] makes.
//!
//! | To follow | Read |
//! |---|---|
//! | A start | `request`, `start`, `routing`, `admission` (with `room`, `queue` and `pools`), `boot`, `journey` |
//! | A command | `commands`, `handle`, `links`, `metering` |
//! | The rest of a life | `pause`, `snapshots`, `deadline`, `stop` |
//! | What no caller asks for | `upkeep`, `checks`, `condition`, `outage` |

mod access;
mod accounts;
mod admission;
mod boot;
mod budgets;
mod catalogue;
mod checks;
mod commands;
mod commits;
mod condition;
mod deadline;
mod error;
mod files;
mod folders;
mod gem;
mod handle;
mod images;
mod interactive;
mod journey;
mod links;
mod lookup;
mod metering;
mod metrics;
mod outage;
mod pause;
mod pools;
mod ports;
mod processes;
mod queue;
mod quotas;
mod request;
mod retry;
mod room;
mod routing;
mod settings;
mod site;
mod snapshots;
mod start;
mod stop;
mod templates;
mod tokens;
mod upkeep;
mod usage;

use std::{collections::HashMap, sync::Arc};

pub use access::{Caller, create_key};
pub use commands::{Command, SessionCommand};
pub use deadline::TimeLeft;
pub use error::Error;
pub use gem::GemCall;
use handle::Resend;
pub use handle::{Handle, Upload};
pub use images::ImageAliases;
pub use interactive::{Heard, Interaction, Until};
pub use metering::time_in_sandboxes;
use parking_lot::Mutex;
pub use pools::PoolConfig;
pub use ports::Port;
pub use request::{Origin, StartRequest};
pub use room::KeyLimits;
pub use routing::Routing;
pub use sandgate_backends::{BackendError, Capabilities, ErrorKind};
pub use sandgate_link::calls::Program;
use sandgate_model::SandboxId;
use sandgate_store::Store;
pub use sandgate_store::{
    CatalogueEntry, Commit, CostRow, Cursor, Dimension, Environment, Filter, Group, Histogram,
    Interval, Page, PastOperation,
};
pub use settings::Settings;
pub use site::Site;
pub use templates::{BuildStep, Recipe};
pub use tokens::{Grant, Ticket};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
pub use usage::{Failures, Period, Receipt};

pub type Result<T> = std::result::Result<T, Error>;

pub struct Setup {
    pub store: Store,
    /// In the order in which they are tried.
    pub sites: Vec<Site>,
    pub routing: Routing,
    pub key_limits: KeyLimits,
    pub pools: Vec<PoolConfig>,
    pub settings: Settings,
    pub images: ImageAliases,
    /// Names this gateway's data folder, for the sandboxes that are bound to it.
    pub node: String,
    /// An admin key that is never stored, for deployments where nobody can run `keys create`.
    pub admin_key: Option<String>,
    /// Demands a key even if none was ever made.
    pub always_need_key: bool,
    /// Sandboxes' tokens are made from it, so replicas must share it.
    pub token_secret: String,
}

pub struct Control {
    store: Store,
    sites: Vec<Arc<Site>>,
    routing: Routing,
    key_limits: KeyLimits,
    keeping: quotas::InProgress,
    pools: pools::Pools,
    queue: queue::Queue,
    settings: Settings,
    images: ImageAliases,
    node: String,
    keys: access::Keys,
    tokens: tokens::Tokens,
    links: links::Links,
    pulse: outage::Pulse,
    /// The starts that this replica is carrying out.
    starts: Mutex<HashMap<SandboxId, Arc<boot::Pending>>>,
    /// One thing is done to a machine at a time, so that a snapshot's brief freeze is not taken for a pause.
    machine_locks: sandgate_backends::KeyedMutex<SandboxId>,
    deadline_locks: sandgate_backends::KeyedMutex<SandboxId>,
    failed_outputs: templates::FailedOutputs,
    recorder: Arc<metering::Recorder>,
    /// Work that must finish although its caller hung up.
    tasks: TaskTracker,
    stopping: CancellationToken,
}

impl Control {
    pub async fn new(setup: Setup) -> Result<Arc<Self>> {
        let keys = access::Keys::new(setup.admin_key.as_deref(), setup.always_need_key);
        keys.reload(&setup.store).await?;
        let sites = Vec::from_iter(setup.sites.into_iter().map(Arc::new));
        let pools =
            pools::Pools::new(setup.pools, &sites, &setup.settings, &setup.images, &setup.node)?;
        Ok(Arc::new(Self {
            store: setup.store,
            sites,
            routing: setup.routing,
            key_limits: setup.key_limits,
            keeping: Default::default(),
            pools,
            queue: Default::default(),
            settings: setup.settings,
            images: setup.images,
            node: setup.node,
            keys,
            tokens: tokens::Tokens::new(&setup.token_secret),
            links: Default::default(),
            pulse: outage::Pulse::new(),
            starts: Default::default(),
            machine_locks: Default::default(),
            deadline_locks: Default::default(),
            failed_outputs: Default::default(),
            recorder: Default::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        }))
    }

    /// Whether sandboxes can be started.
    pub async fn ready(&self) -> Result<()> {
        Ok(self.store.ping().await?)
    }

    /// Runs `work` to its end, even if the returned future is dropped.
    async fn detached<T, F>(self: &Arc<Self>, work: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        use tracing::Instrument;
        self.tasks.spawn(work(self.clone()).in_current_span()).await?
    }
}

/// The time, to the millisecond that the ledger keeps.
fn now() -> jiff::Timestamp {
    let now = jiff::Timestamp::now();
    now.round(jiff::Unit::Millisecond).unwrap_or(now)
}
