//! Looking at each sandbox now and then: its limits are enforced, and its loss is noticed.
//!
//! Each sandbox's row says when it next needs a look. Whichever replica claims it then does the
//! looking, so there is no leader and no timer to lose in a crash.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use sandgate_link::calls::Status;
use sandgate_model::{EndReason, Sandbox, State};
use tokio::time::timeout;

use crate::{
    Control, Error, Handle, Resend, Result, Upload,
    journey::Failure,
    now,
    upkeep::{LEASE, TICK},
};

/// The longest that a loss goes unnoticed while no replica has a link to the sandbox.
const LONGEST_WITHOUT_CHECK: Duration = Duration::from_secs(60);
const CHECKS_AT_ONCE: u32 = 256;

pub(crate) fn next_check(sandbox: &Sandbox, idle_for: Duration) -> Timestamp {
    now() + sandbox.window(now(), idle_for).min(LONGEST_WITHOUT_CHECK)
}

impl Control {
    pub(crate) async fn check_due(self: Arc<Self>) -> Result<()> {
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
    pub(crate) async fn end_neglected(self: Arc<Self>) -> Result<()> {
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
            State::Queued | State::Starting => {
                if self.starts.lock().contains_key(&sandbox.id) || self.pulse.excuses_leases() {
                    return Ok(());
                }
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
                self.end(&sandbox, EndReason::Lifetime, Some(detail), now()).await.map(drop)
            }
            State::Stopped | State::Failed => self.release(sandbox).await.map(drop),
        }
    }

    async fn check_running(self: &Arc<Self>, sandbox: Sandbox) -> Result<()> {
        // Asked even when its lifetime is over: if it ended by itself long ago, that is when its cost stops.
        let handle = Handle::new(self, self.live(sandbox.clone())?);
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
        self.end(&sandbox, reason, None, now()).await.map(drop)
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
}
