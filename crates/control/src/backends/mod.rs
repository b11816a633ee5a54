//! The backends as the operator configured them, and which sandboxes this gateway can reach on them.

mod circuit_breaker;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use sandgate_backends::{Backend, Capabilities, Machine};
use sandgate_model::{Price, Sandbox, SandboxId, Snapshot};
use sandgate_store::{Deployment, Reach};

use self::circuit_breaker::CircuitBreaker;
use crate::{Error, Result, digest::digest};

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ConfiguredBackend {
    pub name: String,
    pub kind: &'static str,
    pub price: Price,
    pub capabilities: Capabilities,
    /// Somebody sends a bill for it, so no start goes there unless the configuration or its caller says so.
    pub paid: bool,
    pub max_sandboxes: Option<u32>,
    pub(crate) settings_digest: [u8; 16],
    pub(crate) driver: Box<dyn Backend>,
    pub(crate) breaker: Mutex<CircuitBreaker>,
}

impl ConfiguredBackend {
    /// Without a cap, and not `paid`. When `settings` change, its pools are filled anew.
    pub fn new(
        name: String,
        kind: &'static str,
        price: Price,
        settings: &impl serde::Serialize,
        driver: Box<dyn Backend>,
    ) -> Self {
        Self {
            name,
            kind,
            price,
            capabilities: driver.capabilities(),
            paid: false,
            max_sandboxes: None,
            settings_digest: digest(settings),
            driver,
            breaker: Mutex::default(),
        }
    }

    /// Tries its credentials and rights.
    pub async fn check(&self) -> Result<()> {
        Ok(self.driver.check().await?)
    }

    pub fn start_monitoring(&self) {
        self.driver.start_monitoring();
    }

    pub fn limitations(&self) -> Vec<String> {
        [self.capabilities.limitations.clone(), self.driver.current_limitations()].concat()
    }

    /// Why its circuit breaker is open, if it is. The manual calls such a backend resting.
    pub fn resting(&self) -> Option<String> {
        self.breaker.lock().open_because.clone()
    }

    /// A moving average of its recent cold starts.
    pub fn start_time(&self) -> Option<Duration> {
        self.breaker.lock().start_time()
    }

    pub(crate) fn require(&self, is_able: bool, operation: &'static str) -> Result<()> {
        let unsupported = || Error::Unsupported { backend: self.name.clone(), operation };
        is_able.then_some(()).ok_or_else(unsupported)
    }

    /// As [`Self::require`], for an operation that saves files. The refusal names a missing setting.
    pub(crate) fn require_saving(&self, is_able: bool, operation: &'static str) -> Result<()> {
        let lacks_storage =
            self.capabilities.saves_to_storage && self.capabilities.snapshot.is_none();
        self.require(
            !lacks_storage,
            "take a snapshot, fork, commit or build without `registry` in `[storage]`",
        )?;
        self.require(is_able, operation)
    }

    /// Inspects a machine that does not exist, which costs nothing and needs a current answer.
    pub(crate) async fn probe(self: Arc<Self>) -> Result<()> {
        if !self.breaker.lock().probe_is_due() {
            return Ok(());
        }
        let nothing = Machine::with_id(SandboxId::random());
        let fault = match tokio::time::timeout(PROBE_TIMEOUT, self.driver.inspect(&nothing)).await {
            Ok(answer) => answer.err().map(|error| error.message),
            Err(_) => Some("it does not answer".to_owned()),
        };
        let mut breaker = self.breaker.lock();
        // Failing starts may have opened the breaker meanwhile.
        if breaker.probe_is_due() {
            match (&breaker.open_because, &fault) {
                (None, Some(cause)) => tracing::warn!(backend = self.name, cause, "resting"),
                (Some(_), None) => tracing::info!(backend = self.name, "in use again"),
                _ => {}
            }
            breaker.probed(fault);
        }
        Ok(())
    }
}

pub struct Backends {
    all: Vec<Arc<ConfiguredBackend>>,
    pub(crate) node: Option<String>,
    pub deployment: Deployment,
}

impl Backends {
    pub(crate) fn new(
        all: Vec<ConfiguredBackend>,
        node: Option<String>,
        deployment: Deployment,
    ) -> Self {
        Self { all: all.into_iter().map(Arc::new).collect(), node, deployment }
    }

    pub fn all(&self) -> &[Arc<ConfiguredBackend>] {
        &self.all
    }

    pub fn named(&self, name: &str) -> Result<&Arc<ConfiguredBackend>> {
        self.all.iter().find(|backend| backend.name == name).ok_or_else(|| {
            let names = self.reach().backends.join(", ");
            Error::invalid("backend", format_args!("`{name}` is not one of: {names}"))
        })
    }

    /// The backend that holds a sandbox's machine, if this gateway may touch that machine.
    pub(crate) fn of(&self, sandbox: &Sandbox) -> Result<&Arc<ConfiguredBackend>> {
        self.require_own(sandbox.created_at)?;
        self.at(&sandbox.placement.backend, sandbox.placement.node.as_deref())
    }

    pub(crate) fn of_snapshot(&self, snapshot: &Snapshot) -> Result<&Arc<ConfiguredBackend>> {
        self.require_own(snapshot.created_at)?;
        self.at(&snapshot.backend, snapshot.node.as_deref())
    }

    pub(crate) fn at(&self, backend: &str, node: Option<&str>) -> Result<&Arc<ConfiguredBackend>> {
        match node.filter(|_| node != self.node.as_deref()) {
            Some(other) => Err(Error::Elsewhere(format!("node `{other}`"))),
            None => {
                self.named(backend).map_err(|_| Error::Elsewhere(format!("backend `{backend}`")))
            }
        }
    }

    /// In a copy of the database, what was made before the copy belongs to the original.
    pub(crate) fn require_own(&self, created_at: Timestamp) -> Result<()> {
        (created_at >= self.deployment.owns_since).then_some(()).ok_or(Error::Inherited)
    }

    /// The node that a new machine on this backend is bound to.
    pub(crate) fn node_for(&self, backend: &ConfiguredBackend) -> Option<String> {
        self.node.clone().filter(|_| backend.capabilities.bound_to_node)
    }

    /// [`Self::of`] as a filter for the store.
    pub(crate) fn reach(&self) -> Reach {
        Reach {
            node: self.node.clone().unwrap_or_default(),
            backends: self.all.iter().map(|backend| backend.name.clone()).collect(),
            created_since: self.deployment.owns_since,
        }
    }
}

pub(crate) fn machine_of(sandbox: &Sandbox) -> Machine {
    let (handle, stale_until) = (sandbox.placement.handle.clone(), sandbox.placement.stale_until);
    Machine { sandbox: sandbox.machine_id().clone(), handle, stale_until }
}
