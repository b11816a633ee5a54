//! One start's way to a linked machine: through the queue, and from backend to backend if it must.

use std::{collections::HashMap, sync::Arc, time::Duration};

use sandgate_backends::{BackendError, Created, ErrorKind, Launch, Progress};
use sandgate_link::{
    Link, LinkError, RefusalKind,
    calls::{Configure, Env},
};
use sandgate_model::{EndReason, Sandbox, SandboxId, State, Verdict};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Control, Error, Site, admission::Admitted, links, metering::Timer, now, retry,
    routing::Candidate, site::machine_of,
};

/// How many passing faults a start puts up with on a backend when it has nowhere else to go. A lack
/// of room it waits out until its timeout.
const MAX_FAULTS: u32 = 4;
/// How long a start stays away from a backend that it has left, times how often it has.
const AVOID_FOR: Duration = Duration::from_secs(3);
/// How often a queued start looks whether other backends have become worth waiting for.
const RECONSIDER_EVERY: Duration = Duration::from_secs(1);
/// What a backend has not removed by then is left to the sweep.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(5);

/// How a machine comes to run.
pub(crate) enum Work {
    Create { launch: Box<Launch>, env: Env },
    Resume,
}

pub(crate) struct Failure {
    pub(crate) reason: EndReason,
    pub(crate) cause: String,
}

impl Failure {
    pub(crate) fn new(cause: impl ToString) -> Self {
        Self { reason: EndReason::StartFailed, cause: cause.to_string() }
    }
}

pub(crate) struct Journey<'a> {
    control: &'a Arc<Control>,
    progress: &'a Progress,
    work: Work,
    candidates: Vec<Candidate>,
    /// As stored, but for what `create` has said of its machine since.
    pub(crate) sandbox: Sandbox,
    heir_of: Option<SandboxId>,
    /// Times its stay in the queue, or on one backend.
    pub(crate) timer: Timer,
    /// How often it has left each backend, and until when it stays away.
    left: HashMap<String, (u32, Instant)>,
}

/// The candidates that are not resting, or else all of them.
pub(crate) fn awake(candidates: &[Candidate]) -> Vec<Candidate> {
    let awake = Vec::from_iter(candidates.iter().filter(|it| it.site.resting().is_none()).cloned());
    if awake.is_empty() { candidates.to_vec() } else { awake }
}

impl<'a> Journey<'a> {
    pub(crate) fn new(
        control: &'a Arc<Control>,
        Admitted { sandbox, heir_of }: Admitted,
        candidates: Vec<Candidate>,
        work: Work,
        progress: &'a Progress,
    ) -> Self {
        let timer = control.recorder.timer(&sandbox, operation(&sandbox));
        Self { control, progress, work, candidates, sandbox, heir_of, timer, left: HashMap::new() }
    }

    pub(crate) async fn travel(&mut self) -> Result<Link, Failure> {
        loop {
            match self.sandbox.state {
                State::Queued => self.wait_for_room().await?,
                State::Starting => {
                    if let Some(link) = self.stay().await? {
                        return Ok(link);
                    }
                }
                _ => return Err(Failure::new("it was stopped")),
            }
        }
    }

    async fn wait_for_room(&mut self) -> Result<(), Failure> {
        let cause = self.sandbox.detail.as_deref().unwrap_or_default();
        self.progress.send_replace(format!("queued, since {cause}"));
        let options_changed = async {
            loop {
                sleep(RECONSIDER_EVERY).await;
                let options = self.options();
                if !options.iter().map(|it| &it.site.name).eq(&self.sandbox.placement.waits_for) {
                    return;
                }
            }
        };
        tokio::select! {
            () = self.control.queue.turn(&self.sandbox.id) => {}
            () = options_changed => {}
            () = self.control.stopping.cancelled() => {
                return Err(Failure::new("the gateway shut down while it was queued"));
            }
        }
        self.move_to(self.options(), None).await
    }

    /// Tries the backend that it is on, until that works or it has moved on.
    async fn stay(&mut self) -> Result<Option<Link>, Failure> {
        let site = self.control.site_of(&self.sandbox).map_err(Failure::new)?.clone();
        let pooled = self.sandbox.started_at.is_none() && self.sandbox.placement.is_from_pool();
        let (mut delays, mut faults) = (delays(), 0);
        loop {
            let error = match self.attempt(&site, pooled).await {
                Ok(link) => return Ok(Some(link)),
                Err(error) => error,
            };
            self.progress.send_replace(error.to_string());
            let elsewhere = if pooled {
                // A pooled machine that has died says nothing against a new one, but its like may be dead too.
                self.candidates.iter_mut().for_each(|candidate| candidate.pool = None);
                self.options()
            } else if error.kind == ErrorKind::Permanent {
                return Err(Failure::new(error));
            } else {
                self.alternatives_to(&site)
            };
            if !elsewhere.is_empty() {
                return self.leave(&site, error, elsewhere).await.map(|()| None);
            }
            faults += u32::from(error.kind != ErrorKind::NoCapacity);
            if faults > MAX_FAULTS {
                return Err(Failure::new(error));
            }
            sleep(delays.next().unwrap_or_default()).await;
        }
    }

    async fn attempt(&mut self, site: &Site, pooled: bool) -> Result<Link, BackendError> {
        let (began, lifetime_left) = (Instant::now(), self.sandbox.lifetime_left(now()));
        match &self.work {
            Work::Resume => {
                site.backend
                    .resume(&machine_of(&self.sandbox), lifetime_left, self.progress)
                    .await?;
                self.hand_over(site, None, Env::new()).await
            }
            Work::Create { env, .. } if pooled => {
                let link = self.heir_of.take().and_then(|id| self.control.links.take_link(&id));
                self.hand_over(site, link, env.clone()).await
            }
            Work::Create { launch, env } => {
                let launch =
                    Launch { sandbox: self.sandbox.machine_id().clone(), ..*launch.clone() };
                let created = site.backend.create(&launch, self.progress).await;
                let Created { handle, resources, limitations } =
                    created.inspect_err(|error| site.observe_start(Err(error)))?;
                (self.sandbox.placement.handle, self.sandbox.placement.limitations) =
                    (handle, limitations);
                if let Some(resources) = resources {
                    self.sandbox.spec.resources = resources;
                }
                let link = self.hand_over(site, None, env.clone()).await?;
                site.observe_start(Ok(began.elapsed()));
                Ok(link)
            }
        }
    }

    /// Gives the agent its owner's variables and limits. A machine that exists is worth a second dial.
    async fn hand_over(
        &self,
        site: &Site,
        link: Option<Link>,
        env: Env,
    ) -> Result<Link, BackendError> {
        let configure = self.control.configuration(&self.sandbox, env);
        let machine = machine_of(&self.sandbox);
        let (configure, machine) = (&configure, &machine);
        let over = |link: Option<Link>| async move {
            let link = match link {
                Some(link) => link,
                None => links::dial(site, machine).await?,
            };
            link.call(configure).await.map_err(|error| match error {
                LinkError::Refused(refusal) if refusal.kind == RefusalKind::Invalid => {
                    BackendError::permanent(refusal)
                }
                other => BackendError::retryable(other),
            })?;
            Ok::<_, BackendError>(link)
        };
        match over(link).await {
            Err(error) if error.kind != ErrorKind::Permanent => over(None).await,
            outcome => outcome,
        }
    }

    async fn leave(
        &mut self,
        site: &Site,
        error: BackendError,
        elsewhere: Vec<Candidate>,
    ) -> Result<(), Failure> {
        tracing::info!(sandbox = %self.sandbox.id, backend = site.name, %error, "moving on");
        if !self.sandbox.placement.is_from_pool() {
            let (times, until) = self.left.entry(site.name.clone()).or_insert((0, Instant::now()));
            *times += 1;
            *until = Instant::now() + AVOID_FOR * *times;
        }
        self.timer.fail(Error::from(error.clone()).code());
        let machine = machine_of(&self.sandbox);
        if !matches!(timeout(CLEAN_UP_TIMEOUT, site.backend.destroy(&machine)).await, Ok(Ok(()))) {
            tracing::debug!(sandbox = %self.sandbox.id, backend = site.name, "left to the sweep");
        }
        self.move_to(elsewhere, Some(error.message)).await
    }

    /// Asks for admission again: from the queue, or from a backend that failed for this `cause`.
    async fn move_to(
        &mut self,
        options: Vec<Candidate>,
        cause: Option<String>,
    ) -> Result<(), Failure> {
        let mut delays = delays();
        let admitted = loop {
            let (seen, options, cause) = (self.sandbox.clone(), options.clone(), cause.clone());
            let admit = self.control.detached(|control| async move {
                let prepare = |stored: &mut Sandbox| {
                    let unchanged = (stored.state, stored.meter) == (seen.state, seen.meter);
                    if let Some(cause) = cause {
                        stored.placement.note(&seen.placement.backend, Verdict::Failed, cause);
                    }
                    unchanged
                };
                control.admit_stored(&seen.id, &options, prepare).await
            });
            match admit.await {
                Ok((admitted, _)) => break admitted,
                Err(Error::Store(_)) => sleep(delays.next().unwrap_or_default()).await,
                Err(Error::OverBudget(cause)) => {
                    return Err(Failure { reason: EndReason::Budget, cause });
                }
                Err(error) => return Err(Failure::new(error)),
            }
        };
        let states = (self.sandbox.state, admitted.sandbox.state);
        (self.sandbox, self.heir_of) = (admitted.sandbox, admitted.heir_of);
        if states == (State::Queued, State::Starting) {
            self.timer.succeed();
        }
        if states != (State::Queued, State::Queued) && self.sandbox.state.is_pending() {
            self.timer = self.control.recorder.timer(&self.sandbox, operation(&self.sandbox));
            self.progress.send_replace(String::new());
        }
        Ok(())
    }

    /// The backends that are worth a try now, or else all that are not resting.
    fn options(&self) -> Vec<Candidate> {
        let promising = self.select(|site| self.is_promising(site));
        if promising.is_empty() { awake(&self.candidates) } else { promising }
    }

    /// As a last resort, those that are resting but that this start has not tried.
    fn alternatives_to(&self, failed: &Site) -> Vec<Candidate> {
        let promising = self.select(|site| site.name != failed.name && self.is_promising(site));
        if !promising.is_empty() {
            return promising;
        }
        self.select(|site| site.name != failed.name && !self.left.contains_key(&site.name))
    }

    fn is_promising(&self, site: &Site) -> bool {
        let avoided = self.left.get(&site.name).is_some_and(|(_, until)| *until > Instant::now());
        !avoided && site.resting().is_none()
    }

    fn select(&self, wanted: impl Fn(&Site) -> bool) -> Vec<Candidate> {
        self.candidates.iter().filter(|candidate| wanted(&candidate.site)).cloned().collect()
    }
}

impl Control {
    /// What the agent is told of its sandbox's limits, with variables to add.
    pub(crate) fn configuration(&self, sandbox: &Sandbox, env: Env) -> Configure {
        let (idle_timeout, lifetime_left) =
            (sandbox.spec.idle_timeout, sandbox.lifetime_left(now()));
        let size = &sandbox.spec.resources;
        Configure {
            env,
            defaults: Default::default(),
            idle_timeout,
            lifetime_left,
            grace: self.settings.grace_s.0,
            cpus: Some(size.whole_cpus()),
            memory_bytes: Some(size.memory.0),
            disk_bytes: size.disk.map(|disk| disk.0),
        }
    }
}

fn operation(sandbox: &Sandbox) -> &'static str {
    match sandbox {
        Sandbox { state: State::Queued, .. } => "queue",
        Sandbox { started_at: Some(_), .. } => "resume",
        _ if sandbox.placement.pool.is_some() => "fill_pool",
        _ => "start",
    }
}

fn delays() -> impl Iterator<Item = Duration> {
    retry::delays(Duration::from_millis(100), Duration::from_secs(3))
}
