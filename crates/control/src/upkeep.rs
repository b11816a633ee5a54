//! What happens without a caller: limits are enforced, losses noticed and leftovers removed.
//!
//! Each sandbox's row says when it next needs a look. Whichever replica claims it then does the
//! looking, so there is no leader and no timer to lose in a crash.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use sandgate_link::calls::Status;
use sandgate_model::{EndReason, Sandbox, State};
use tokio::time::{MissedTickBehavior, timeout};

use crate::{Control, Error, Handle, Resend, Result, Site, Upload, journey::Failure, now};

/// How long a replica may take over a sandbox's next step before another steps in.
pub(crate) const LEASE: Duration = Duration::from_secs(20);
/// The longest that a loss goes unnoticed while no replica has a link to the sandbox.
const LONGEST_WITHOUT_CHECK: Duration = Duration::from_secs(60);
/// A query on a connection that died unnoticed never returns, so a round of upkeep has an end.
const LONGEST_ROUND: Duration = Duration::from_secs(30);
const CHECKS_AT_ONCE: u32 = 256;
const TICK: Duration = Duration::from_millis(250);

pub(crate) fn next_check(sandbox: &Sandbox, idle_for: Duration) -> Timestamp {
    now() + sandbox.window(now(), idle_for).min(LONGEST_WITHOUT_CHECK)
}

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
        self.start_leases();
        self.every(TICK / 5, "advance the queue", Self::advance_queue);
        self.every(TICK, "fill pools", Self::fill_pools);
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
        self.recorder.flush(&self.store).await
    }

    /// Logs a failure when it begins and when it ends, not at each tick.
    pub(crate) fn every<F>(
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

    async fn check_due(self: Arc<Self>) -> Result<()> {
        for live in self.links.take_broken() {
            let control = self.clone();
            // Dialling again is what finds out whether the sandbox is lost.
            tokio::spawn(async move {
                while let Err(Error::Store(_)) = control.link(&live).await {
                    tokio::time::sleep(TICK).await;
                }
            });
        }
        let backends = Vec::from_iter(self.sites.iter().map(|site| site.name.as_str()));
        let due = self.store.claim_due(&self.node, &backends, now(), now() + LEASE, CHECKS_AT_ONCE);
        for sandbox in due.await? {
            let control = self.clone();
            self.tasks.spawn(async move {
                let id = sandbox.id.clone();
                if let Err(error) = control.check(sandbox).await {
                    tracing::debug!(sandbox = %id, ?error, "its check did not finish");
                }
            });
        }
        Ok(())
    }

    /// A sandbox whose backend or node no gateway has any more. Its agent ends it at its lifetime at the
    /// latest, so that is when its cost stops.
    async fn end_neglected(self: Arc<Self>) -> Result<()> {
        let unchecked = self.store.running_but_unchecked(now() - LONGEST_WITHOUT_CHECK).await?;
        for sandbox in unchecked.iter().filter(|sandbox| self.site_of(sandbox).is_err()) {
            let (id, placement) = (&sandbox.id, &sandbox.placement);
            tracing::warn!(sandbox = %id, backend = placement.backend, node = placement.node, "no gateway looks after it");
            let end = sandbox.state_since + sandbox.lifetime_left(sandbox.state_since);
            if end + self.settings.grace_s.0 < now() {
                let detail = Some("no gateway had its backend any more".into());
                self.record_end(id, EndReason::Lifetime, detail, end, |it| {
                    it.state == State::Running
                })
                .await?;
            }
        }
        Ok(())
    }

    async fn check(self: &Arc<Self>, sandbox: Sandbox) -> Result<()> {
        match sandbox.state {
            State::Queued | State::Starting if self.starts.lock().contains_key(&sandbox.id) => {
                Ok(())
            }
            State::Queued | State::Starting => {
                let failure = Failure::new("the gateway that was starting it went away");
                self.give_up_start(&sandbox, failure).await
            }
            State::Running => self.check_running(sandbox).await,
            State::Paused => {
                let expiry = self.paused_until(&sandbox);
                if expiry > now() {
                    return self.check_again(&sandbox, expiry, Duration::ZERO).await;
                }
                let detail = "it was paused for longer than paused sandboxes are kept".to_owned();
                self.end(&sandbox.id, EndReason::Lifetime, Some(detail), now()).await.map(drop)
            }
            State::Stopped | State::Failed => self.release(sandbox).await.map(drop),
        }
    }

    async fn check_running(self: &Arc<Self>, sandbox: Sandbox) -> Result<()> {
        // Asked even when its lifetime is over: if it ended by itself long ago, that is when its cost stops.
        let handle = Handle { control: self.clone(), live: self.live(sandbox.clone())? };
        let touch = sandbox.placement.pool.is_some();
        let status = handle.send(Status { touch }, Resend::Freely, Upload::None);
        let idle_for = match timeout(LEASE / 4, status).await {
            Ok(Ok((activity, _))) => activity.idle_for,
            // It may be frozen by a pause whose gateway died. If it is only busy, its lifetime bounds it.
            _ => {
                let machine = timeout(LEASE / 4, self.check_machine(&handle.live)).await;
                machine.unwrap_or(Ok(()))?;
                Duration::ZERO
            }
        };
        self.collect_busy_time(&sandbox.id).await;
        let idle = idle_for >= sandbox.spec.idle_timeout;
        let reason = if sandbox.lifetime_left(now()).is_zero() {
            EndReason::Lifetime
        } else if sandbox.time_to_deadline(now()).is_some_and(|left| idle || left.is_zero()) {
            return self.enforce_deadline(&sandbox).await.map(drop);
        } else if idle {
            EndReason::Idle
        } else {
            return self.check_again(&sandbox, next_check(&sandbox, idle_for), idle_for).await;
        };
        self.end(&sandbox.id, reason, None, now()).await.map(drop)
    }

    /// Whoever has changed the row since it was `seen` has also said when to look again.
    async fn check_again(&self, seen: &Sandbox, at: Timestamp, idle_for: Duration) -> Result<()> {
        let postpone = |sandbox: &mut Sandbox| {
            if sandbox == seen {
                sandbox.check_at = Some(at);
                sandbox.reserve(now(), idle_for);
            }
        };
        self.update(&seen.id, postpone).await.map(drop)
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
