//! Carries out effects on machines, and reports the outcome to the record.
//!
//! The record changes first. If the backend then fails, the lease lapses and a check repeats the effect.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_backends::{Health, KeyedMutex};
use sandgate_link::calls::{Env, SaveVariables};
use sandgate_model::{
    EndReason, Sandbox, SandboxId,
    lifecycle::{DEADLINE_PASSED, Effect, Event, LEASE, Report},
};
use tokio::sync::OwnedMutexGuard;

use super::{
    pending::PendingStarts,
    records::{Change, Records},
};
use crate::{
    Error, Result,
    backends::{Backends, machine_of},
    links::Links,
    metering::Recorder,
    now,
    scheduler::{Kept, Quotas},
    tasks::Tasks,
};

const SAVE_VARIABLES_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(new)]
pub(crate) struct Machines {
    records: Arc<Records>,
    backends: Arc<Backends>,
    links: Arc<Links>,
    pending: Arc<PendingStarts>,
    quotas: Arc<Quotas>,
    recorder: Arc<Recorder>,
    tasks: Tasks,
    #[new(default)]
    locks: KeyedMutex<SandboxId>,
}

impl Machines {
    /// One thing is done to a machine at a time, so that a snapshot's freeze is not taken for a pause.
    /// A stop waits for this lock, so never hold it while the workload runs and something slow goes on.
    pub(crate) async fn lock(&self, id: &SandboxId) -> OwnedMutexGuard<()> {
        self.locks.lock(id.clone()).await
    }

    /// Applies an event and carries out its effect, even if the caller goes away.
    pub(super) async fn apply(self: &Arc<Self>, id: &SandboxId, event: Event) -> Result<Sandbox> {
        let id = id.clone();
        let work = |this: Arc<Self>| async move {
            this.take_effect(this.records.apply(&id, event).await?).await
        };
        self.tasks.detach(self, work).await
    }

    /// As [`Self::apply`], but it returns once the record has changed.
    pub(crate) async fn apply_in_background(
        self: &Arc<Self>,
        id: &SandboxId,
        event: Event,
    ) -> Result<()> {
        let id = id.clone();
        let work = |this: Arc<Self>| async move {
            let change = this.records.apply(&id, event).await?;
            this.tasks.clone().spawn(async move { this.take_effect(change).await.is_ok() });
            Ok(())
        };
        self.tasks.detach(self, work).await
    }

    /// Cancels this replica's start of a sandbox that has ended, and then carries out the effect.
    async fn take_effect(&self, (sandbox, effect): Change) -> Result<Sandbox> {
        let start = self.pending.get(&sandbox.id).filter(|it| it.generation < sandbox.generation);
        if let Some(start) = start.filter(|_| sandbox.state().has_ended()) {
            start.cancel.cancel();
            start.outcome().await;
            // The start's own task removes a machine that it had begun to make.
            let latest = self.records.load(&sandbox.id).await?;
            if latest.version() != sandbox.version() {
                return Ok(latest);
            }
        }
        self.carry_out((sandbox, effect)).await
    }

    pub(super) async fn carry_out(&self, mut change: Change) -> Result<Sandbox> {
        // `Start` and `Configure` need the caller's data, so the code that causes them carries them out.
        while let (seen, Some(effect)) = &change
            && !matches!(effect, Effect::Start | Effect::Configure)
        {
            let _exclusive = self.lock(&seen.id).await;
            // A resume or restart may have come first. Nothing comes after a removal.
            if *effect != Effect::Remove {
                let latest = self.records.load(&seen.id).await?;
                if latest.version() != seen.version() {
                    return Ok(latest);
                }
            }
            change = match effect {
                Effect::Pause => self.pause_at_deadline(seen).await?,
                Effect::PauseAgain { detail } => self.pause_again(seen, detail.clone()).await?,
                _ => self.halt_or_remove(seen, *effect == Effect::Halt).await?,
            };
        }
        Ok(change.0)
    }

    /// The caller must hold the machine's lock, and pass a freshly loaded record of a running sandbox.
    pub(super) async fn pause(&self, sandbox: &Sandbox) -> Result<Change> {
        let timer = self.recorder.timer(sandbox, "pause");
        let paused = async {
            let _claim = self.quotas.claim(sandbox.owner.as_deref(), Kept::Paused).await?;
            self.save_variables(sandbox).await;
            self.backends.of(sandbox)?.driver.pause(&machine_of(sandbox)).await?;
            self.links.retire(&sandbox.id);
            self.report(sandbox, Report::Paused { detail: None }).await
        };
        timer.finish(paused.await)
    }

    /// A copy reads the sandbox's variables from a file that the workload can change, so the agent writes
    /// that file anew first. Returns the caller's variables, if the sandbox runs and its agent answers.
    pub(crate) async fn save_variables(&self, sandbox: &Sandbox) -> Option<Env> {
        self.links.try_call(sandbox, SaveVariables {}, SAVE_VARIABLES_TIMEOUT).await
    }

    /// Must succeed between taking a snapshot of the sandbox and deleting that snapshot.
    pub(crate) async fn record_stale_until(&self, id: &SandboxId) -> Result<()> {
        let sandbox = self.records.load(id).await?;
        let time = self.backends.of(&sandbox)?.driver.stale_until(&machine_of(&sandbox)).await?;
        let Some(time) = time else { return Ok(()) };
        self.records.apply(id, Event::StaleUntil(time)).await.map(drop)
    }

    async fn pause_at_deadline(&self, sandbox: &Sandbox) -> Result<Change> {
        match self.pause(sandbox).await {
            Err(Error::OverQuota(cause)) => {
                let detail = format!("{DEADLINE_PASSED}, and it could not be paused: {cause}");
                self.report(sandbox, ended(EndReason::Lifetime, detail)).await
            }
            paused => paused,
        }
    }

    async fn pause_again(&self, sandbox: &Sandbox, detail: Option<String>) -> Result<Change> {
        let (driver, machine) = (&self.backends.of(sandbox)?.driver, machine_of(sandbox));
        let report = match driver.inspect(&machine).await {
            Ok(Health::Gone) => {
                ended(EndReason::BackendLost, detail.unwrap_or(MACHINE_GONE.into()))
            }
            Ok(Health::Ended { reason: reason @ EndReason::Evicted, detail, .. }) => {
                ended(reason, detail)
            }
            _ => {
                if let Err(error) = driver.pause(&machine).await {
                    tracing::warn!(sandbox = %sandbox.id, %error, "could not be paused again");
                }
                Report::Paused { detail }
            }
        };
        self.report(sandbox, report).await
    }

    async fn halt_or_remove(&self, sandbox: &Sandbox, keep_files: bool) -> Result<Change> {
        let (driver, machine) = (&self.backends.of(sandbox)?.driver, machine_of(sandbox));
        let work = if keep_files { driver.halt(&machine) } else { driver.destroy(&machine) };
        let released = tokio::time::timeout(LEASE, work).await;
        if !matches!(released, Ok(Ok(()))) {
            tracing::warn!(sandbox = %sandbox.id, ?released, "its machine is still there");
            return Ok((sandbox.clone(), None));
        }
        self.records.apply(&sandbox.id, Event::about(sandbox, Report::Released)).await
    }

    async fn report(&self, seen: &Sandbox, report: Report) -> Result<Change> {
        self.records.apply_with_retries(&seen.id, Event::about(seen, report)).await
    }
}

pub(super) const MACHINE_GONE: &str = "its machine is gone";

fn ended(reason: EndReason, detail: String) -> Report {
    Report::Ended { reason, detail: Some(detail), at: now() }
}
