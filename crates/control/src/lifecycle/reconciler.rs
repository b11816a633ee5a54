//! Checks each sandbox when its record says so, and removes machines that have no record.
//!
//! Whichever replica claims a due record does the check, so there is no leader and no timer to lose in a crash.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_link::calls::Status;
use sandgate_model::{
    Phase, Sandbox,
    lifecycle::{Event, LEASE, Report},
};
use sandgate_store::Store;
use tokio::time::timeout;

use super::{
    connections::Connections, database_monitor::DatabaseMonitor, machines::Machines,
    pending::PendingStarts,
};
use crate::{
    Result,
    backends::{Backends, ConfiguredBackend},
    links::Links,
    now,
};

const CHECKS_AT_ONCE: u32 = 256;

#[derive(new)]
pub(crate) struct Reconciler {
    store: Store,
    backends: Arc<Backends>,
    links: Arc<Links>,
    machines: Arc<Machines>,
    connections: Arc<Connections>,
    pending: Arc<PendingStarts>,
    database: Arc<DatabaseMonitor>,
}

impl Reconciler {
    pub(crate) async fn check_due(self: Arc<Self>) -> Result<()> {
        self.links.take_broken().into_iter().for_each(|it| self.connections.link_in_background(it));
        let reach = self.backends.reach();
        for sandbox in self.store.claim_due(&reach, now(), now() + LEASE, CHECKS_AT_ONCE).await? {
            let this = self.clone();
            tokio::spawn(async move {
                if let Err(error) = this.check(&sandbox).await {
                    tracing::debug!(sandbox = %sandbox.id, ?error, "its check did not finish");
                }
            });
        }
        Ok(())
    }

    async fn check(&self, sandbox: &Sandbox) -> Result<()> {
        let is_excused =
            || self.pending.get(&sandbox.id).is_some() || self.database.had_recent_outage();
        let idle_for = match sandbox.phase {
            Phase::Queued(_) | Phase::Starting(_) if is_excused() => return Ok(()),
            // Asked even when its lifetime is over: if it ended by itself long ago, that is when its cost stops.
            Phase::Running => self.ask_agent(sandbox).await?,
            _ => Duration::ZERO,
        };
        let checked = Report::Checked { lease: sandbox.lease_until, idle_for };
        self.machines.apply(&sandbox.id, Event::about(sandbox, checked)).await.map(drop)
    }

    /// How long the sandbox has been idle. Fails if its machine turns out not to run.
    async fn ask_agent(&self, sandbox: &Sandbox) -> Result<Duration> {
        let entry = self.links.insert(sandbox.clone(), None)?;
        let status = Status { touch: sandbox.placement.pool.is_some() };
        let ask = async { self.connections.link(&entry).await.ok()?.call(&status).await.ok() };
        let activity = timeout(LEASE / 4, ask).await.ok().flatten();
        if activity.is_none() {
            // It may be frozen by a pause whose gateway died. If it is only busy, its lifetime still applies.
            timeout(LEASE / 4, self.connections.check_machine(&entry)).await.unwrap_or(Ok(()))?;
        }
        self.connections.collect_busy_time(sandbox).await;
        Ok(activity.map_or(Duration::ZERO, |activity| activity.idle_for))
    }

    /// Drops the cache entries of sandboxes that another replica ended while this one had no open link.
    pub(crate) async fn forget_ended(self: Arc<Self>) -> Result<()> {
        self.store.repair_has_machine().await?;
        let cached = self.links.ids();
        let known = self.store.sandboxes_with_machines().await?;
        for id in cached.iter().filter(|id| !known.contains(id.as_str())) {
            self.links.retire(id);
        }
        Ok(())
    }

    /// Records are written before machines are made, so the backend's list is read first.
    pub(crate) async fn sweep(self: Arc<Self>, backend: Arc<ConfiguredBackend>) -> Result<()> {
        let machines = backend.driver.list().await?;
        let known = self.store.machines(&backend.name).await?;
        let mut outcome = Ok(());
        for orphan in machines.iter().filter(|machine| !known.contains(machine.sandbox.as_str())) {
            tracing::info!(sandbox = %orphan.sandbox, backend = backend.name, "removing an orphan");
            outcome = backend.driver.destroy(orphan).await.and(outcome);
        }
        Ok(outcome?)
    }
}
