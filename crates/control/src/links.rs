//! This replica's cache of links to running sandboxes' agents. It decides nothing about a sandbox.

use std::{collections::HashMap, sync::Arc, time::Duration};

use derive_new::new;
use parking_lot::RwLock;
use sandgate_backends::BackendError;
use sandgate_link::{
    Link,
    calls::{Call, FoundAccount},
};
use sandgate_model::{Phase, Sandbox, SandboxId};
use sandgate_store::Series;
use tokio::{
    sync::{Mutex, OnceCell},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Error, Result,
    backends::{Backends, ConfiguredBackend, machine_of},
};

const DIAL_TIMEOUT: Duration = Duration::from_secs(20);

/// A sandbox that was running when this replica last read its record.
#[derive(new)]
pub(crate) struct LinkEntry {
    pub(crate) sandbox: Sandbox,
    pub(crate) backend: Arc<ConfiguredBackend>,
    pub(crate) series: Arc<Series>,
    pub(crate) link: Mutex<Option<Link>>,
    #[new(default)]
    pub(crate) login_account: OnceCell<FoundAccount>,
    /// Fires when the sandbox is known to have stopped running. A frozen agent would never say so.
    #[new(default)]
    pub(crate) retired: CancellationToken,
}

#[derive(new)]
pub(crate) struct Links {
    backends: Arc<Backends>,
    #[new(default)]
    entries: RwLock<HashMap<SandboxId, Arc<LinkEntry>>>,
}

impl Links {
    pub(crate) fn get(&self, id: &SandboxId) -> Option<Arc<LinkEntry>> {
        self.entries.read().get(id).cloned()
    }

    pub(crate) fn ids(&self) -> Vec<SandboxId> {
        self.entries.read().keys().cloned().collect()
    }

    /// Fails unless the sandbox runs. An entry that is as new is kept, so that racing callers share one link.
    pub(crate) fn insert(&self, sandbox: Sandbox, link: Option<Link>) -> Result<Arc<LinkEntry>> {
        if sandbox.phase != Phase::Running {
            return Err(Error::wrong_state(&sandbox));
        }
        let backend = self.backends.of(&sandbox)?.clone();
        let mut entries = self.entries.write();
        if let Some(known) = entries.get(&sandbox.id) {
            if known.sandbox.state_since >= sandbox.state_since {
                return Ok(known.clone());
            }
            known.retired.cancel();
        }
        let (id, series) = (sandbox.id.clone(), Arc::new(Series::from(&sandbox)));
        let entry = Arc::new(LinkEntry::new(sandbox, backend, series, link.into()));
        entries.insert(id, entry.clone());
        Ok(entry)
    }

    pub(crate) fn retire(&self, id: &SandboxId) {
        if let Some(entry) = self.entries.write().remove(id) {
            entry.retired.cancel();
        }
    }

    /// Retires the entry, and returns its link unless that is being dialled.
    pub(crate) fn take_link(&self, id: &SandboxId) -> Option<Link> {
        let link = self.get(id)?.link.try_lock().ok().and_then(|mut link| link.take());
        self.retire(id);
        link
    }

    /// The entries whose link broke while nobody was using it. Each is returned once.
    pub(crate) fn take_broken(&self) -> Vec<Arc<LinkEntry>> {
        let take_if_closed = |entry: &&Arc<LinkEntry>| {
            let link = entry.link.try_lock();
            link.is_ok_and(|mut link| link.take_if(|link| link.is_closed()).is_some())
        };
        self.entries.read().values().filter(take_if_closed).cloned().collect()
    }

    /// Tries a call once, for work that can do without the reply.
    pub(crate) async fn try_call<C: Call>(
        &self,
        sandbox: &Sandbox,
        call: C,
        patience: Duration,
    ) -> Option<C::Reply> {
        let backend = self.backends.of(sandbox).ok().filter(|_| sandbox.phase == Phase::Running)?;
        let send = async {
            // The lock is held during a redial, which may in turn be waiting for our caller.
            let cached =
                self.get(&sandbox.id).and_then(|entry| entry.link.try_lock().ok()?.clone());
            let link = match cached.filter(|link| !link.is_closed()) {
                Some(link) => link,
                None => dial(backend, sandbox).await.ok()?,
            };
            link.call(&call).await.ok()
        };
        timeout(patience, send).await.ok()?
    }
}

pub(crate) async fn dial(
    backend: &ConfiguredBackend,
    sandbox: &Sandbox,
) -> std::result::Result<Link, BackendError> {
    let open = async {
        let stream = backend.driver.connect(&machine_of(sandbox)).await?;
        Link::open(stream).await.map_err(BackendError::retryable)
    };
    let silent = |_| BackendError::undetermined("the sandbox's agent did not answer");
    timeout(DIAL_TIMEOUT, open).await.map_err(silent)?
}
