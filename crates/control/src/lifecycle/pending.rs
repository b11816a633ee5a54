//! The starts that this replica is carrying out, and their leases.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::Duration,
};

use derive_new::new;
use parking_lot::Mutex;
use sandgate_backends::Progress;
use sandgate_model::{Sandbox, SandboxId, lifecycle::LEASE};
use sandgate_store::Store;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::now;

#[derive(new)]
pub(crate) struct PendingStart {
    pub(super) owner: Option<String>,
    pub(super) generation: u32,
    #[new(default)]
    pub(crate) progress: Progress,
    #[new(default)]
    pub(super) cancel: CancellationToken,
    #[new(default)]
    pub(super) done: CancellationToken,
    #[new(default)]
    pub(super) running: OnceLock<Sandbox>,
}

impl PendingStart {
    /// Waits for the start's end, and gives the record that it left if the sandbox runs.
    pub(super) async fn outcome(&self) -> Option<&Sandbox> {
        self.done.cancelled().await;
        self.running.get()
    }
}

/// Shows what a backend is waiting for when that changes, at most once in each `period`.
pub(crate) async fn show_progress(
    progress: &Progress,
    period: Duration,
    show: impl Fn(&str),
) -> Infallible {
    let mut shown = String::new();
    loop {
        sleep(period).await;
        let latest = progress.borrow().clone();
        if latest != shown && !latest.is_empty() {
            show(&latest);
            shown = latest;
        }
    }
}

#[derive(new)]
pub(crate) struct PendingStarts {
    store: Store,
    #[new(default)]
    all: Mutex<HashMap<SandboxId, Arc<PendingStart>>>,
}

impl PendingStarts {
    pub(super) fn get(&self, id: &SandboxId) -> Option<Arc<PendingStart>> {
        self.all.lock().get(id).cloned()
    }

    pub(super) fn add(&self, sandbox: &Sandbox) -> Arc<PendingStart> {
        let start = Arc::new(PendingStart::new(sandbox.owner.clone(), sandbox.generation));
        self.all.lock().insert(sandbox.id.clone(), start.clone());
        start
    }

    pub(super) fn remove(&self, id: &SandboxId, start: &Arc<PendingStart>) {
        let mut all = self.all.lock();
        // The next resume may have begun already.
        if all.get(id).is_some_and(|latest| Arc::ptr_eq(latest, start)) {
            all.remove(id);
        }
    }

    /// Also cancels the starts that another replica has ended.
    pub(crate) async fn renew_leases(self: Arc<Self>) {
        loop {
            sleep(LEASE / 8).await;
            let starts = self.all.lock().clone();
            let ids = Vec::from_iter(starts.keys());
            let renew = self.store.renew_starts(&ids, now() + LEASE);
            if !ids.is_empty()
                && let Ok(Ok(renewed)) = tokio::time::timeout(LEASE / 2, renew).await
            {
                let ended = starts.iter().filter(|(id, _)| !renewed.contains(id.as_str()));
                ended.for_each(|(_, start)| start.cancel.cancel());
            }
        }
    }
}
