//! Ending sandboxes. The row ends first and the machine goes after, so a removal that fails is tried again.

use std::sync::Arc;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use sandgate_model::{EndReason, MachineState, Sandbox, SandboxId, State};

use crate::{Caller, Control, Error, Filter, Page, Result, now, site::machine_of, upkeep::LEASE};

const STOPS_AT_ONCE: usize = 16;

impl Control {
    /// Stopping one that has ended changes nothing.
    pub async fn stop(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.get(caller, id).await?;
        if sandbox.state.has_ended() {
            return Ok(sandbox);
        }
        if caller.require_admin().is_ok() && self.site(&sandbox.placement.backend).is_err() {
            // Its backend has left the configuration. That must not keep its meter running.
            let detail = Some(
                "its backend is not configured, so its machine is left to end by itself".into(),
            );
            return self.record_end(id, EndReason::Requested, detail, now(), |_| true).await;
        }
        self.site_of(&sandbox)?;
        self.detached(|control| async move {
            let timer = control.recorder.timer(&sandbox, "stop");
            control.collect_busy_time(&sandbox.id).await;
            let ended = control
                .record_end(&sandbox.id, EndReason::Requested, None, now(), |_| true)
                .await?;
            timer.finish(control.cancel_and_release(ended).await)
        })
        .await
    }

    /// Stops it and keeps no files for a restart.
    pub async fn remove(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        let (caller, id) = (caller.clone(), id.clone());
        self.detached(|control| async move {
            let stopped = control.stop(&caller, &id).await?;
            if stopped.kept_until().is_some() {
                control.discard(&caller, &id).await
            } else {
                Ok(stopped)
            }
        })
        .await
    }

    /// Stops every sandbox that matches, and returns those that it stopped.
    pub async fn stop_all(
        self: &Arc<Self>,
        caller: &Caller,
        filter: Filter,
    ) -> Result<Vec<Sandbox>> {
        let states = vec![State::Queued, State::Starting, State::Running, State::Paused];
        let found = self.list(caller, Filter { states, ..filter }, &Page::ALL).await?;
        let caller = caller.clone();
        self.detached(|control| async move {
            let (control, caller) = (&control, &caller);
            let stop =
                move |sandbox: Sandbox| async move { control.stop(caller, &sandbox.id).await };
            // Collected first, so that one failure does not spare the rest.
            let outcomes: Vec<_> =
                stream::iter(found).map(stop).buffered(STOPS_AT_ONCE).collect().await;
            outcomes.into_iter().collect()
        })
        .await
    }

    /// Removes the files that a stopped sandbox kept for a restart. Its record and cost stay.
    pub async fn discard(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.get(caller, id).await?;
        self.site_of(&sandbox)?;
        self.detached(|control| async move {
            let timer = control.recorder.timer(&sandbox, "discard");
            let sandbox = control.update(&sandbox.id, keep_no_longer).await?;
            if !sandbox.state.has_ended() {
                return timer.finish(Err(Error::wrong_state(&sandbox)));
            }
            timer.finish(control.release(sandbox).await)
        })
        .await
    }

    /// Ends it for what was found when it was `seen`, unless it has begun or ceased to run since.
    pub(crate) async fn end(
        self: &Arc<Self>,
        seen: &Sandbox,
        reason: EndReason,
        detail: Option<String>,
        at: Timestamp,
    ) -> Result<Sandbox> {
        let (id, state, since) = (seen.id.clone(), seen.state, seen.state_since);
        let still = move |stored: &Sandbox| {
            (stored.state, stored.state_since) == (state, since)
                || (stored.state.is_pending() && state.is_pending())
        };
        self.detached(|control| async move {
            control.release(control.record_end(&id, reason, detail, at, still).await?).await
        })
        .await
    }

    /// Ends it if `still` holds of its row. Its cost has stopped on return, and its machine goes afterwards.
    pub(crate) async fn end_soon(
        self: &Arc<Self>,
        id: &SandboxId,
        reason: EndReason,
        detail: &str,
        still: fn(&Sandbox) -> bool,
    ) -> Result<()> {
        let (id, detail, at) = (id.clone(), Some(detail.to_owned()), now());
        self.detached(|control| async move {
            let ended = control.record_end(&id, reason, detail, at, still).await?;
            if ended.state.has_ended() {
                control
                    .tasks
                    .clone()
                    .spawn(async move { control.cancel_and_release(ended).await.is_ok() });
            }
            Ok(())
        })
        .await
    }

    async fn cancel_and_release(&self, ended: Sandbox) -> Result<Sandbox> {
        let pending = self.starts.lock().get(&ended.id).cloned();
        match pending {
            // The start's own task removes whatever it had made.
            Some(pending) => {
                pending.cancel.cancel();
                pending.outcome().await;
                self.release(self.load(&ended.id).await?).await
            }
            None => self.release(ended).await,
        }
    }

    pub(crate) async fn record_end(
        &self,
        id: &SandboxId,
        reason: EndReason,
        detail: Option<String>,
        at: Timestamp,
        still: impl Fn(&Sandbox) -> bool,
    ) -> Result<Sandbox> {
        let end = |sandbox: &mut Sandbox| {
            if sandbox.state.has_ended() || !still(sandbox) {
                return;
            }
            sandbox.end(reason, detail.clone(), at.min(now()));
            sandbox.check_at = (sandbox.machine != MachineState::Removed).then(|| now() + LEASE);
            let restartable =
                matches!(reason, EndReason::Requested | EndReason::Idle | EndReason::Budget);
            if !restartable || sandbox.started_at.is_none() {
                sandbox.keep_stopped_for = None;
            }
            tracing::info!(sandbox = %id, %reason, detail, "ended");
        };
        let ended = self.update(id, end).await?;
        if ended.state.has_ended() {
            self.links.retire(id);
        }
        Ok(ended)
    }

    /// Halts or removes the machine of a sandbox that has ended. If the backend fails, upkeep comes back to it.
    pub(crate) async fn release(&self, sandbox: Sandbox) -> Result<Sandbox> {
        let _exclusive = self.machine_locks.lock(sandbox.id.clone()).await;
        let expire = |sandbox: &mut Sandbox| {
            if sandbox.kept_until().is_some_and(|until| until <= now()) {
                keep_no_longer(sandbox);
            }
        };
        // Where files are kept, a restart may have come first, so the row decides.
        let sandbox = match sandbox.keep_stopped_for {
            Some(_) => self.update(&sandbox.id, expire).await?,
            None => sandbox,
        };
        if !sandbox.state.has_ended() || sandbox.machine == MachineState::Removed {
            return Ok(sandbox);
        }
        let (backend, machine) = (&self.site_of(&sandbox)?.backend, machine_of(&sandbox));
        let kept_until = sandbox.kept_until();
        let (work, reached) = match kept_until {
            Some(_) => (backend.halt(&machine), MachineState::Halted),
            None => (backend.destroy(&machine), MachineState::Removed),
        };
        let released = tokio::time::timeout(LEASE, work).await;
        if !matches!(released, Ok(Ok(()))) {
            tracing::warn!(sandbox = %sandbox.id, ?released, "its machine is still there");
            return Ok(sandbox);
        }
        let record = |stored: &mut Sandbox| {
            if stored.state.has_ended() && stored.kept_until() == kept_until {
                (stored.machine, stored.check_at) = (reached, kept_until);
            }
        };
        self.update(&sandbox.id, record).await
    }
}

fn keep_no_longer(sandbox: &mut Sandbox) {
    if sandbox.state.has_ended() && sandbox.machine != MachineState::Removed {
        sandbox.keep_stopped_for = None;
        (sandbox.machine, sandbox.check_at) = (MachineState::Present, Some(now() + LEASE));
    }
}
