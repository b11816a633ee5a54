//! Working links to sandboxes. A link that breaks is dialled again, which is also how a lost machine is noticed.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_backends::Health;
use sandgate_link::{Link, calls::CollectBusyTime};
use sandgate_model::{
    EndReason, Phase, Sandbox, SandboxId,
    lifecycle::{Event, Report},
};
use sandgate_store::Store;
use tokio::time::{sleep, timeout};

use super::{
    machines::{MACHINE_GONE, Machines},
    records::Records,
};
use crate::{
    Error, Result,
    backends::machine_of,
    links::{LinkEntry, Links, dial},
    now, retry,
    settings::Settings,
};

/// A stop must not wait long for an agent that hangs.
const BUSY_TIME_PATIENCE: Duration = Duration::from_millis(500);

#[derive(new)]
pub(crate) struct Connections {
    store: Store,
    records: Arc<Records>,
    machines: Arc<Machines>,
    links: Arc<Links>,
    settings: Arc<Settings>,
}

impl Connections {
    /// The cached entry, or else one from the stored record. Fails unless the sandbox runs.
    pub(crate) async fn entry(&self, id: &SandboxId) -> Result<Arc<LinkEntry>> {
        match self.links.get(id) {
            Some(entry) => Ok(entry),
            None => self.links.insert(self.records.load(id).await?, None),
        }
    }

    /// Waits for the link during an outage, and fails once the sandbox is known not to run.
    pub(crate) async fn link(&self, entry: &LinkEntry) -> Result<Link> {
        let mut cause = "its link is down".to_owned();
        let repair = async {
            let mut link = entry.link.lock().await;
            let mut delays = retry::delays(Duration::from_millis(20), Duration::from_secs(1));
            loop {
                if let Some(open) = link.as_ref().filter(|link| !link.is_closed()) {
                    return Ok(open.clone());
                }
                self.latest_record(entry).await?;
                match dial(&entry.backend, &entry.sandbox).await {
                    Ok(dialled) => *link = Some(dialled),
                    Err(error) => {
                        cause = error.message;
                        self.check_machine(entry).await?;
                        sleep(delays.next().unwrap_or_default()).await;
                    }
                }
            }
        };
        timeout(self.settings.outage_timeout_s.0, repair)
            .await
            .unwrap_or(Err(Error::Unreachable(cause)))
    }

    pub(super) fn link_in_background(self: &Arc<Self>, entry: Arc<LinkEntry>) {
        let this = self.clone();
        tokio::spawn(async move {
            while let Err(Error::Store(_)) = this.link(&entry).await {
                sleep(Duration::from_millis(250)).await;
            }
        });
    }

    /// Dials a running sandbox ahead of its use, unless this replica has an entry for it.
    pub(super) fn link_ahead(self: &Arc<Self>, sandbox: Sandbox) {
        if self.links.get(&sandbox.id).is_none()
            && let Ok(entry) = self.links.insert(sandbox, None)
        {
            self.link_in_background(entry);
        }
    }

    /// Fails, and records why, if the backend says for certain that the machine does not run.
    pub(super) async fn check_machine(&self, entry: &LinkEntry) -> Result<()> {
        let exclusive = self.machines.lock(&entry.sandbox.id).await;
        let seen = self.latest_record(entry).await?;
        let (reason, detail, at) = match entry.backend.driver.inspect(&machine_of(&seen)).await {
            Ok(Health::Ended { reason, detail, at }) => {
                (reason, Some(detail), at.unwrap_or_else(now))
            }
            Ok(Health::Gone) => (EndReason::BackendLost, Some(MACHINE_GONE.into()), now()),
            Ok(Health::Paused) => {
                let paused = Event::about(&seen, Report::Paused { detail: None });
                return require_running(self.records.apply(&seen.id, paused).await?.0).map(drop);
            }
            Ok(Health::Starting | Health::Running) | Err(_) => return Ok(()),
        };
        drop(exclusive);
        let ended = Event::about(&seen, Report::Ended { reason, detail, at });
        require_running(self.machines.apply(&seen.id, ended).await?).map(drop)
    }

    /// Moves the agent's count of busy time into the ledger. If that fails, the time counts as idle.
    pub(crate) async fn collect_busy_time(&self, sandbox: &Sandbox) {
        let busy = self.links.try_call(sandbox, CollectBusyTime {}, BUSY_TIME_PATIENCE).await;
        // The agent is not trusted, and no sandbox lives this long.
        let busy = busy.unwrap_or_default().min(Duration::from_secs(u32::MAX.into()));
        if busy.as_millis() > 0
            && let Err(error) = self.store.add_busy_time(&sandbox.id, busy).await
        {
            tracing::debug!(sandbox = %sandbox.id, ?error, "its busy time was not recorded");
        }
    }

    /// Fails if another replica has paused or ended the sandbox. Without the database, gives the cached record.
    async fn latest_record(&self, entry: &LinkEntry) -> Result<Sandbox> {
        let latest = self.records.load_promptly(&entry.sandbox.id).await;
        require_running(latest.unwrap_or_else(|| entry.sandbox.clone()))
            .inspect_err(|_| self.links.retire(&entry.sandbox.id))
    }
}

pub(super) fn require_running(sandbox: Sandbox) -> Result<Sandbox> {
    if sandbox.phase == Phase::Running { Ok(sandbox) } else { Err(Error::wrong_state(&sandbox)) }
}
