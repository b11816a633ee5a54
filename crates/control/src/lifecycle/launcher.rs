//! Runs each admitted start in a task of its own, with its timeout, and records how it finished.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_model::{
    Phase,
    lifecycle::{Event, Failure},
};

use super::{
    attempt::{AttemptContext, NewMachine, StartAttempt},
    machines::Machines,
    pending::{PendingStart, PendingStarts, show_progress},
    records::Records,
};
use crate::{
    Result,
    links::Links,
    scheduler::{Admitted, Candidate},
    settings::Settings,
    tasks::Tasks,
};

const LOG_PROGRESS_EVERY: Duration = Duration::from_secs(5);

#[derive(new)]
pub(crate) struct Launcher {
    context: Arc<AttemptContext>,
    pending: Arc<PendingStarts>,
    records: Arc<Records>,
    machines: Arc<Machines>,
    links: Arc<Links>,
    settings: Arc<Settings>,
    tasks: Tasks,
}

impl Launcher {
    /// Without a `new_machine`, it resumes or restarts the sandbox's own.
    pub(super) fn launch(
        self: &Arc<Self>,
        admitted: Admitted,
        candidates: Vec<Candidate>,
        new_machine: Option<NewMachine>,
    ) -> Arc<PendingStart> {
        let (id, pending) = (admitted.sandbox.id.clone(), self.pending.add(&admitted.sandbox));
        let (this, start) = (self.clone(), pending.clone());
        self.tasks.spawn(async move {
            let _wakes_waiters = start.done.clone().drop_guard();
            let usual_limit = this.settings.startup_timeout_s.0;
            let limit = new_machine.as_ref().map_or(usual_limit, |it| it.launch.startup_timeout);
            let (context, progress) = (&this.context, &start.progress);
            let attempt = StartAttempt::new(context, admitted, candidates, new_machine, progress);
            if let Err(error) = this.run(attempt, limit, &start).await {
                tracing::warn!(sandbox = %id, ?error, "the end of a start could not be recorded");
            }
            this.pending.remove(&id, &start);
        });
        pending
    }

    async fn run(
        &self,
        mut attempt: StartAttempt<'_>,
        limit: Duration,
        start: &PendingStart,
    ) -> Result<()> {
        let admitted = attempt.sandbox.clone();
        // Few SDKs show why a start takes long, so the operator's log does.
        let log =
            |progress: &str| tracing::info!(sandbox = %admitted.id, progress, "still starting");
        let linked = tokio::select! {
            linked = attempt.run() => linked,
            () = start.cancel.cancelled() => Err(Failure::new("it was stopped")),
            () = tokio::time::sleep(limit) => Err(timed_out(limit, &start.progress.borrow())),
            never = show_progress(&start.progress, LOG_PROGRESS_EVERY, log) => match never {},
        };
        let StartAttempt { sandbox, mut timer, .. } = attempt;
        let outcome = linked.as_ref().map(drop).map_err(Failure::clone);
        let finished = Event::StartFinished { attempt: Box::new(sandbox), outcome };
        let (stored, effect) = self.records.apply_expecting(&admitted, finished).await?;
        match linked {
            Ok(link) if stored.phase == Phase::Running => {
                timer.succeed();
                let backend = &stored.placement.backend;
                tracing::info!(sandbox = %stored.id, backend, image = stored.image, "running");
                let running = start.running.get_or_init(|| stored).clone();
                return self.links.insert(running, Some(link)).map(drop);
            }
            Err(Failure { reason, cause }) if !start.cancel.is_cancelled() => {
                timer.fail(reason.into());
                tracing::warn!(sandbox = %stored.id, cause, "did not start");
            }
            _ => {}
        }
        self.machines.carry_out((stored, effect)).await.map(drop)
    }
}

fn timed_out(limit: Duration, progress: &str) -> Failure {
    let (seconds, lead) =
        (limit.as_secs_f64(), if progress.is_empty() { "" } else { "; last seen: " });
    Failure::new(format!("not ready within its start-up timeout of {seconds} s{lead}{progress}"))
}
