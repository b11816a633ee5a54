//! The task that sees a start through, and records how it ended.
//!
//! Its replica holds a lease on the row: if this gateway dies, another finds the lease lapsed.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::Duration,
};

use sandgate_model::{EndReason, MachineState, Sandbox, SandboxId, State};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    Control, Result,
    admission::Admitted,
    checks::next_check,
    journey::{Failure, Journey, Work},
    now,
    routing::Candidate,
    site::machine_of,
    upkeep::LEASE,
};

const LOG_PROGRESS_EVERY: Duration = Duration::from_secs(5);

/// A start in progress on this replica.
pub(crate) struct Pending {
    pub(crate) owner: Option<String>,
    pub(crate) progress: watch::Receiver<String>,
    pub(crate) cancel: CancellationToken,
    done: CancellationToken,
    running: OnceLock<Sandbox>,
}

impl Pending {
    /// Waits for the start's end, and gives the row that it left if the sandbox runs.
    pub(crate) async fn outcome(&self) -> Option<&Sandbox> {
        self.done.cancelled().await;
        self.running.get()
    }
}

impl Control {
    /// Takes a sandbox that was just admitted on to `running`, or back.
    pub(crate) fn boot_in_background(
        self: &Arc<Self>,
        admitted: Admitted,
        candidates: Vec<Candidate>,
        work: Work,
    ) -> Arc<Pending> {
        let id = admitted.sandbox.id.clone();
        let (progress, watching) = watch::channel(String::new());
        let start = Arc::new(Pending {
            owner: admitted.sandbox.owner.clone(),
            progress: watching,
            cancel: Default::default(),
            done: Default::default(),
            running: OnceLock::new(),
        });
        self.starts.lock().insert(id.clone(), start.clone());
        let (control, pending) = (self.clone(), start.clone());
        let task = async move {
            let _wakes_waiters = pending.done.clone().drop_guard();
            let limit = match &work {
                Work::Create { launch, .. } => launch.startup_timeout,
                Work::Resume => control.settings.startup_timeout_s.0,
            };
            let journey = Journey::new(&control, admitted, candidates, work, &progress);
            if let Err(error) = control.boot(journey, limit, &pending).await {
                tracing::warn!(sandbox = %id, ?error, "the end of a start could not be recorded");
            }
            let mut starts = control.starts.lock();
            // The next resume may have begun already.
            if starts.get(&id).is_some_and(|latest| Arc::ptr_eq(latest, &pending)) {
                starts.remove(&id);
            }
        };
        self.tasks.spawn(task.in_current_span());
        start
    }

    async fn boot(
        self: &Arc<Self>,
        mut journey: Journey<'_>,
        limit: Duration,
        pending: &Pending,
    ) -> Result<()> {
        let Pending { progress, cancel, running, .. } = pending;
        let admitted = journey.sandbox.clone();
        let id = &admitted.id;
        let linked = tokio::select! {
            linked = journey.travel() => linked,
            () = cancel.cancelled() => Err(Failure::new("it was stopped")),
            () = tokio::time::sleep(limit) => Err(timed_out(limit, &progress.borrow())),
            never = log_progress(id, progress) => match never {},
        };
        let Journey { sandbox, mut timer, .. } = journey;
        let site = self.site_of(&sandbox)?;

        let record = |stored: &mut Sandbox| {
            let same_machine = (&stored.placement.backend, stored.machine_id())
                == (&sandbox.placement.backend, sandbox.machine_id());
            if sandbox.state != State::Starting || !same_machine {
                return;
            }
            stored.placement.handle.clone_from(&sandbox.placement.handle);
            stored.placement.limitations.clone_from(&sandbox.placement.limitations);
            if stored.state.has_ended() {
                // Whoever stopped it may have removed the machine before all of it existed.
                (stored.machine, stored.check_at) = (MachineState::Present, Some(now() + LEASE));
            } else if stored.state == State::Starting && linked.is_ok() {
                if stored.spec.resources != sandbox.spec.resources {
                    stored.spec.resources.clone_from(&sandbox.spec.resources);
                    stored.meter.rate = site.price.rate(&stored.spec.resources);
                }
                stored.enter(State::Running, now());
                stored.check_at = Some(next_check(stored, Duration::ZERO));
                stored.keep_stopped_for.take_if(|_| site.capabilities.halt.is_none());
            }
        };
        // Mostly nothing has touched the row since its admission.
        let mut stored = admitted.clone();
        record(&mut stored);
        if stored == admitted || !self.store.swap_sandbox(&admitted, &stored).await.unwrap_or(false)
        {
            stored = self.update_persistently(id, record).await?;
        }
        match (stored.state, linked) {
            (State::Running, Ok(link)) => {
                timer.succeed();
                tracing::info!(sandbox = %stored.id, backend = site.name, image = stored.image, "running");
                self.links.insert(running.get_or_init(|| stored).clone(), site.clone(), Some(link));
                Ok(())
            }
            (State::Queued | State::Starting, Err(failure)) => {
                timer.fail(failure.reason.into());
                self.give_up_start(&stored, failure).await
            }
            // Another replica took this one for dead, and may have paused the machine before it woke.
            (State::Paused, _) => Ok(site.backend.pause(&machine_of(&stored)).await?),
            _ => self.release(stored).await.map(drop),
        }
    }

    /// Renews the leases of all this replica's starts, and cancels those that another replica has ended.
    /// It goes on through a shutdown, as the starts do.
    pub(crate) async fn hold_leases(self: Arc<Self>) {
        loop {
            tokio::time::sleep(LEASE / 8).await;
            let starts = self.starts.lock().clone();
            let ids = Vec::from_iter(starts.keys());
            if !ids.is_empty()
                && let Ok(Ok(renewed)) =
                    tokio::time::timeout(LEASE / 2, self.store.renew_starts(&ids, now() + LEASE))
                        .await
            {
                let ended = starts.iter().filter(|(id, _)| !renewed.contains(id.as_str()));
                ended.for_each(|(_, pending)| pending.cancel.cancel());
            }
        }
    }

    /// A first start fails for good. A resume or restart goes back to where it was, since files are at stake.
    pub(crate) async fn give_up_start(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        failure: Failure,
    ) -> Result<()> {
        let Failure { reason, cause } = failure;
        tracing::warn!(sandbox = %sandbox.id, cause, "did not start");
        let mut earlier = sandbox.history.iter().rev().map(|transition| transition.from);
        let reason = match earlier.find(|state| !state.is_pending()) {
            Some(State::Paused) => return self.pause_again(sandbox, cause).await,
            Some(State::Stopped) => EndReason::Requested,
            _ => reason,
        };
        self.end(sandbox, reason, Some(cause), now()).await.map(drop)
    }
}

/// Few SDKs show why a start takes long, so whoever watches the gateway is told.
async fn log_progress(id: &SandboxId, progress: &watch::Receiver<String>) -> Infallible {
    let mut logged = String::new();
    loop {
        tokio::time::sleep(LOG_PROGRESS_EVERY).await;
        let news = progress.borrow().clone();
        if news != logged && !news.is_empty() {
            tracing::info!(sandbox = %id, progress = news, "still starting");
            logged = news;
        }
    }
}

fn timed_out(limit: Duration, last_progress: &str) -> Failure {
    let late = format!("not ready within its start-up timeout of {} s", limit.as_secs_f64());
    Failure::new(if last_progress.is_empty() {
        late
    } else {
        format!("{late}; last seen: {last_progress}")
    })
}
