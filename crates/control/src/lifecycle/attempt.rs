//! One start, from its admission to a configured link: through the queue, and to other backends if it must.

use std::{collections::HashMap, sync::Arc, time::Duration};

use derive_new::new;
use sandgate_backends::{BackendError, Created, ErrorKind, Launch, Progress};
use sandgate_link::{Link, LinkError, RefusalKind, calls::Env};
use sandgate_model::{
    EndReason, Phase, Sandbox, SandboxId, Snapshot, Start, Verdict, lifecycle::Failure,
};
use tokio::time::{Instant, sleep, timeout};

use super::entrypoint;
use crate::{
    Error,
    backends::{Backends, ConfiguredBackend, machine_of},
    links::{Links, dial},
    metering::{Recorder, Timer},
    now, retry,
    scheduler::{Admission, Admitted, Candidate, Queue, StoredImages, not_resting},
    settings::Settings,
    tasks::Tasks,
};

/// How many faults a start retries on a backend when it has no other. It waits for room until its timeout.
const MAX_FAULTS: u32 = 4;
/// How long a start avoids a backend that it has left, multiplied by how often it has left it.
const AVOID_FOR: Duration = Duration::from_secs(3);
/// How often a queued start checks whether it should wait for other backends.
const RECONSIDER_EVERY: Duration = Duration::from_secs(1);
/// A machine that its backend has not removed by then is left to the sweep.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(5);

/// What a first start needs beyond its record. It is never stored, since it may hold secrets.
pub(super) struct NewMachine {
    pub(super) launch: Launch,
    pub(super) snapshot: Option<Snapshot>,
    /// The caller's variables. A pool's machine gets no variables at all.
    pub(super) env: Option<Env>,
    pub(super) entrypoint: bool,
}

/// The parts that every [`StartAttempt`] uses.
#[derive(new)]
pub(crate) struct AttemptContext {
    admission: Arc<Admission>,
    queue: Arc<Queue>,
    backends: Arc<Backends>,
    stored: Arc<StoredImages>,
    links: Arc<Links>,
    recorder: Arc<Recorder>,
    settings: Arc<Settings>,
    tasks: Tasks,
}

pub(super) struct StartAttempt<'a> {
    context: &'a AttemptContext,
    progress: &'a Progress,
    /// `None` for a resume or restart.
    new_machine: Option<NewMachine>,
    candidates: Vec<Candidate>,
    /// The stored record, with what the backend has said of the machine since.
    pub(super) sandbox: Sandbox,
    from_pool: Option<SandboxId>,
    /// Times its stay in the queue, or on one backend.
    pub(super) timer: Timer,
    /// How often it has left each backend, and until when it avoids it.
    left: HashMap<String, (u32, Instant)>,
}

impl<'a> StartAttempt<'a> {
    pub(super) fn new(
        context: &'a AttemptContext,
        Admitted { sandbox, from_pool }: Admitted,
        candidates: Vec<Candidate>,
        new_machine: Option<NewMachine>,
        progress: &'a Progress,
    ) -> Self {
        let (timer, left) = (context.recorder.timer(&sandbox, operation(&sandbox)), HashMap::new());
        Self { context, progress, new_machine, candidates, sandbox, from_pool, timer, left }
    }

    pub(super) async fn run(&mut self) -> Result<Link, Failure> {
        loop {
            if let Phase::Queued(_) = self.sandbox.phase {
                self.wait_for_room().await?;
            } else if let Some(link) = self.try_backend().await? {
                return Ok(link);
            }
        }
    }

    async fn wait_for_room(&mut self) -> Result<(), Failure> {
        let cause = self.sandbox.detail.as_deref().unwrap_or_default();
        self.progress.send_replace(format!("queued, since {cause}"));
        let options_changed = async {
            let waits_for = &self.sandbox.placement.waits_for;
            sleep(RECONSIDER_EVERY).await;
            while self.options().iter().map(|it| &it.backend.name).eq(waits_for) {
                sleep(RECONSIDER_EVERY).await;
            }
        };
        tokio::select! {
            () = self.context.queue.wait_for_turn(&self.sandbox.id) => {}
            () = options_changed => {}
            () = self.context.tasks.stopping.cancelled() => {
                return Err(Failure::new("the gateway shut down while it was queued"));
            }
        }
        self.readmit(self.options(), None).await
    }

    /// Tries the backend that the sandbox is on. `None` if the sandbox has moved to another, or to the queue.
    async fn try_backend(&mut self) -> Result<Option<Link>, Failure> {
        let backend = self.context.backends.of(&self.sandbox).map_err(Failure::new)?;
        let (mut delays, mut faults) = (delays(), 0);
        loop {
            let error = match self.try_once(backend).await {
                Ok(link) => return Ok(Some(link)),
                Err(error) => error,
            };
            self.progress.send_replace(error.to_string());
            self.candidates
                .iter_mut()
                .for_each(|it| it.was_tried |= it.backend.name == backend.name);
            let elsewhere = if self.from_pool.is_some() {
                // Retry with a cold start and skip the pools. Don't count this against the backend.
                self.candidates.iter_mut().for_each(|candidate| candidate.pool = None);
                self.options()
            } else if error.kind == ErrorKind::Permanent {
                return Err(Failure::new(error));
            } else {
                self.alternatives_to(backend)
            };
            if !elsewhere.is_empty() {
                return self.leave(backend, error, elsewhere).await.map(|()| None);
            }
            faults += u32::from(error.kind != ErrorKind::NoCapacity);
            if faults > MAX_FAULTS {
                return Err(Failure::new(error));
            }
            sleep(delays.next().unwrap_or_default()).await;
        }
    }

    async fn try_once(&mut self, backend: &ConfiguredBackend) -> Result<Link, BackendError> {
        let (began, sandbox) = (Instant::now(), &mut self.sandbox);
        sandbox.keep_stopped_for.take_if(|_| backend.capabilities.halt.is_none());
        let Some(NewMachine { launch, snapshot, entrypoint, .. }) = &self.new_machine else {
            let lifetime_left = sandbox.lifetime_left(now());
            backend.driver.resume(&machine_of(sandbox), lifetime_left, self.progress).await?;
            sandbox.placement.stale_until =
                backend.driver.stale_until(&machine_of(sandbox)).await?;
            return self.configure(backend, None).await;
        };
        let mut launch = Launch { sandbox: sandbox.machine_id().clone(), ..launch.clone() };
        if let Some(snapshot) = snapshot {
            let source = self.context.stored.source_on(backend, snapshot, self.progress).await;
            launch.source = source.map_err(|error| match error {
                Error::Backend(error) => error,
                Error::Store(_) => BackendError::retryable(error),
                other => BackendError::permanent(other),
            })?;
        }
        if *entrypoint && sandbox.terms.command.is_none() {
            sandbox.terms.command = Some(entrypoint::find(backend, &launch, self.progress).await?);
        }
        if let Some(pooled) = &self.from_pool {
            return self.configure(backend, self.context.links.take_link(pooled)).await;
        }
        let created = backend.driver.create(&launch, self.progress).await;
        let Created { handle, resources, limitations } =
            created.inspect_err(|error| backend.breaker.lock().failed(error))?;
        (sandbox.placement.handle, sandbox.placement.limitations) = (handle, limitations);
        if let Some(resources) = resources {
            (sandbox.meter.rate, sandbox.spec.resources) =
                (backend.price.rate(&resources), resources);
        }
        let link = self.configure(backend, None).await?;
        backend.breaker.lock().started(began.elapsed());
        Ok(link)
    }

    /// Gives the agent its variables and limits. The machine exists, so a failure is worth a second dial.
    async fn configure(
        &self,
        backend: &ConfiguredBackend,
        link: Option<Link>,
    ) -> Result<Link, BackendError> {
        let env = self.new_machine.as_ref().and_then(|it| it.env.as_ref());
        let (sandbox, configure) =
            (&self.sandbox, &self.context.settings.configure(&self.sandbox, env));
        let send = |link: Option<Link>| async move {
            let link = match link {
                Some(link) => link,
                None => dial(backend, sandbox).await?,
            };
            let set_up = async {
                link.call(configure).await?;
                entrypoint::start(&link, sandbox).await
            };
            set_up.await.and(Ok(link)).map_err(|error| match error {
                LinkError::Refused(it) if it.kind == RefusalKind::Invalid => {
                    BackendError::permanent(it)
                }
                other => BackendError::retryable(other),
            })
        };
        match send(link).await {
            Err(error) if error.kind != ErrorKind::Permanent => send(None).await,
            outcome => outcome,
        }
    }

    async fn leave(
        &mut self,
        backend: &ConfiguredBackend,
        error: BackendError,
        elsewhere: Vec<Candidate>,
    ) -> Result<(), Failure> {
        tracing::info!(sandbox = %self.sandbox.id, backend = backend.name, %error, "moving on");
        if self.from_pool.is_none() {
            let (times, until) =
                self.left.entry(backend.name.clone()).or_insert((0, Instant::now()));
            *times += 1;
            *until = Instant::now() + AVOID_FOR * *times;
        }
        self.timer.fail(Error::from(error.clone()).code());
        let machine = machine_of(&self.sandbox);
        if !matches!(timeout(CLEAN_UP_TIMEOUT, backend.driver.destroy(&machine)).await, Ok(Ok(())))
        {
            tracing::debug!(sandbox = %self.sandbox.id, backend = backend.name, "left to the sweep");
        }
        self.readmit(elsewhere, Some(error.message)).await
    }

    /// Asks for admission again: from the queue, or from a backend that failed for this `cause`.
    async fn readmit(
        &mut self,
        options: Vec<Candidate>,
        cause: Option<String>,
    ) -> Result<(), Failure> {
        let (start, mut delays) = (self.sandbox.phase.start().unwrap_or(Start::Create), delays());
        let admitted = loop {
            let (seen, options, cause) = (self.sandbox.clone(), options.clone(), cause.clone());
            let admit =
                self.context.tasks.detach(&self.context.admission, |admission| async move {
                    // An earlier try may have committed although its answer was lost.
                    let is_unchanged = |stored: &mut Sandbox| {
                        if let Some(cause) = cause {
                            stored.placement.note(&seen.placement.backend, Verdict::Failed, cause);
                        }
                        let progress = |it: &Sandbox| (it.generation, it.phase, it.meter.since);
                        progress(stored) == progress(&seen)
                    };
                    admission.admit_stored(&seen.id, start, &options, is_unchanged).await
                });
            match admit.await {
                Ok((admitted, _)) if admitted.sandbox.generation == self.sandbox.generation => {
                    break admitted;
                }
                Ok(_) => return Err(Failure::new("it was stopped")),
                Err(Error::Store(_)) => sleep(delays.next().unwrap_or_default()).await,
                Err(Error::OverBudget(cause)) => {
                    return Err(Failure { reason: EndReason::Budget, cause });
                }
                Err(error) => return Err(Failure::new(error)),
            }
        };
        let phases = (self.sandbox.phase, admitted.sandbox.phase);
        (self.sandbox, self.from_pool) = (admitted.sandbox, admitted.from_pool);
        match phases {
            (Phase::Queued(_), Phase::Queued(_)) => return Ok(()),
            (Phase::Queued(_), Phase::Starting(_)) => self.timer.succeed(),
            (_, Phase::Queued(_) | Phase::Starting(_)) => {}
            _ => return Err(Failure::new("it was stopped")),
        }
        self.timer = self.context.recorder.timer(&self.sandbox, operation(&self.sandbox));
        self.progress.send_replace(String::new());
        Ok(())
    }

    /// The backends that are worth a try now, or else all that are not resting.
    fn options(&self) -> Vec<Candidate> {
        let promising = self.select(|it| self.is_promising(it));
        if promising.is_empty() { not_resting(&self.candidates) } else { promising }
    }

    /// The other backends that are worth a try, or else the resting ones that this start has not tried.
    fn alternatives_to(&self, failed: &ConfiguredBackend) -> Vec<Candidate> {
        let promising = self.select(|it| it.name != failed.name && self.is_promising(it));
        if !promising.is_empty() {
            return promising;
        }
        self.select(|it| it.name != failed.name && !self.left.contains_key(&it.name))
    }

    fn is_promising(&self, backend: &ConfiguredBackend) -> bool {
        let is_avoided =
            self.left.get(&backend.name).is_some_and(|(_, until)| *until > Instant::now());
        !is_avoided && backend.resting().is_none()
    }

    fn select(&self, wanted: impl Fn(&ConfiguredBackend) -> bool) -> Vec<Candidate> {
        self.candidates.iter().filter(|candidate| wanted(&candidate.backend)).cloned().collect()
    }
}

fn operation(sandbox: &Sandbox) -> &'static str {
    match sandbox.phase {
        Phase::Queued(_) => "queue",
        Phase::Starting(Start::Resume | Start::Restart) => "resume",
        _ if sandbox.placement.pool.is_some() => "fill_pool",
        _ => "start",
    }
}

fn delays() -> impl Iterator<Item = Duration> {
    retry::delays(Duration::from_millis(100), Duration::from_secs(3))
}
