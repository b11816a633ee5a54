//! What happens without a caller: the schedule of every job, and the removal of leftovers.

use std::{sync::Arc, time::Duration};

use sandgate_store::StoreError;
use tokio::time::{MissedTickBehavior, timeout};

use crate::{Control, Result, Site, now};

/// How long a replica may take over a sandbox's next step before another steps in.
pub(crate) const LEASE: Duration = Duration::from_secs(20);
/// A query on a connection that died unnoticed never returns, so a round of upkeep has an end.
const LONGEST_ROUND: Duration = Duration::from_secs(30);
/// How long a gateway that is shutting down tries to write its last records.
const LAST_WRITE: Duration = Duration::from_secs(20);
pub(crate) const TICK: Duration = Duration::from_millis(250);

impl Control {
    /// The one part of upkeep that a process needs to start a sandbox beside running gateways.
    pub fn start_leases(self: &Arc<Self>) {
        tokio::spawn(self.clone().hold_leases());
    }

    pub fn start_upkeep(self: &Arc<Self>) {
        self.every(TICK, "check sandboxes", Self::check_due);
        self.every(2 * TICK, "write operations", |control| async move {
            control.recorder.flush(&control.store).await
        });
        self.every(Duration::from_secs(1), "read keys", |control| async move {
            control.keys.reload(&control.store).await.map(|()| control.pulse.beat())
        });
        self.every(Duration::from_secs(60), "forget ended sandboxes", Self::forget_ended);
        self.every(Duration::from_secs(60), "expire operations", |control| async move {
            let before = now() - control.settings.operation_retention_s.0;
            Ok(control.store.expire_operations(before).await?)
        });
        self.every(Duration::from_secs(60), "pack latency", |control| async move {
            Ok(control.store.pack_latency(now()).await?)
        });
        self.start_leases();
        self.every(TICK / 5, "advance the queue", Self::advance_queue);
        self.every(TICK, "fill pools", Self::fill_pools);
        self.every(Duration::from_secs(1), "link to pools", Self::link_to_pools);
        self.every(Duration::from_secs(30), "trim pools", Self::trim_pools);
        self.every(2 * TICK, "enforce budgets", Self::enforce_budgets);
        self.every(Duration::from_secs(60), "settle budgets", |control| async move {
            Ok(control.store.settle_budgets(now()).await?)
        });
        self.every(Duration::from_secs(15), "remove snapshots", Self::remove_deleted_snapshots);
        self.every(Duration::from_secs(60), "look for neglected sandboxes", Self::end_neglected);
        for site in self.sites.clone() {
            let probed = site.clone();
            self.every(2 * TICK, "probe a backend", move |_| probed.clone().probe());
            let sweep = move |control: Arc<Self>| control.sweep(site.clone());
            self.every(Duration::from_secs(30), "sweep for orphans", sweep);
        }
    }

    /// Gives work in progress this long to finish, then writes the last records. Sandboxes run on.
    pub async fn shut_down(&self, patience: Duration) -> Result<()> {
        self.stopping.cancel();
        self.tasks.close();
        if timeout(patience, self.tasks.wait()).await.is_err() {
            tracing::warn!(tasks = self.tasks.len(), "leaving unfinished work to the next gateway");
        }
        timeout(LAST_WRITE, self.recorder.flush(&self.store)).await.map_err(StoreError::from)?
    }

    /// Logs a failure when it begins and when it ends, not at each tick.
    fn every<F>(
        self: &Arc<Self>,
        period: Duration,
        job: &'static str,
        work: impl Fn(Arc<Self>) -> F + Send + 'static,
    ) where
        F: Future<Output = Result<()>> + Send,
    {
        let control = self.clone();
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(async move {
            let mut ticks = tokio::time::interval(period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            let mut failing = false;
            loop {
                ticks.tick().await;
                let round = timeout(LONGEST_ROUND.max(10 * period), work(control.clone())).await;
                let failed = !matches!(round, Ok(Ok(())));
                match (failing, failed) {
                    (false, true) => tracing::warn!(job, ?round, "upkeep is failing"),
                    (true, false) => tracing::info!(job, "upkeep works again"),
                    _ => {}
                }
                failing = failed;
            }
        }));
    }

    /// For those that another replica ended while this one had no link whose end would have told it.
    async fn forget_ended(self: Arc<Self>) -> Result<()> {
        let remembered = self.links.ids();
        let known = self.store.sandboxes_with_machines().await?;
        for id in remembered.iter().filter(|id| !known.contains(id.as_str())) {
            self.links.retire(id);
        }
        Ok(())
    }

    /// Removes machines that the store does not know. Rows come before machines, so the list is read first.
    async fn sweep(self: Arc<Self>, site: Arc<Site>) -> Result<()> {
        let machines = site.backend.list().await?;
        let known = self.store.machines(&site.name).await?;
        let mut outcome = Ok(());
        for orphan in machines.iter().filter(|machine| !known.contains(machine.sandbox.as_str())) {
            tracing::info!(sandbox = %orphan.sandbox, backend = site.name, "removing an orphan");
            outcome = site.backend.destroy(orphan).await.and(outcome);
        }
        Ok(outcome?)
    }
}
