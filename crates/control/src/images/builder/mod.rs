//! The builder. It runs the steps that are not cached, each in a sandbox of its own, and saves each as a
//! snapshot. Dockerfiles and E2B's recipes are two ways to give it steps.

mod cache;
mod copy;
mod job;
mod log;
mod step;

use std::sync::Arc;

use derive_new::new;
use sandgate_backends::{BackendError, Described, Progress, Source};
use sandgate_dockerfile::{Action as DockerfileAction, Files};
use sandgate_model::{ImageConfig, Keeps, Login, PullPolicy, Snapshot, SnapshotId};
use sandgate_store::CachedStep;
use tokio::time::timeout;

pub use self::log::{LineKind, LogLine};
pub(crate) use self::{cache::BuildCache, step::StepRunner};
use self::{cache::Hold, log::TIME_LIMIT};
pub(super) use self::{
    job::{Action, Base, Job},
    log::{Log, check_ending, run_command},
};
use super::snapshots::{Made, Snapshots};
use crate::{
    Error, Result,
    auth::Caller,
    backends::{Backends, ConfiguredBackend},
    now,
    scheduler::{BuildStart, Origin, Plan, Planner, StartRequest, StoredImages, not_resting},
    tasks::Tasks,
};

#[derive(new)]
pub(crate) struct Builder {
    backends: Arc<Backends>,
    planner: Arc<Planner>,
    stored: Arc<StoredImages>,
    snapshots: Arc<Snapshots>,
    cache: Arc<BuildCache>,
    runner: Arc<StepRunner>,
    tasks: Tasks,
}

impl Builder {
    /// The first backend to which `start` could be routed, and which `check` accepts.
    pub(super) async fn choose_backend(
        &self,
        caller: &Caller,
        start: &StartRequest,
        check: impl Fn(&ConfiguredBackend) -> Result<()>,
    ) -> Result<Arc<ConfiguredBackend>> {
        let mut candidates = self.planner.plan(caller, start).await?.candidates;
        if !candidates.iter().any(|it| check(&it.backend).is_ok()) {
            check(&candidates[0].backend)?;
        }
        candidates.retain(|it| check(&it.backend).is_ok());
        Ok(not_resting(&candidates).remove(0).backend)
    }

    /// Finds out what `origin` is right now.
    pub(super) async fn describe(&self, job: &Job, origin: Origin, log: &Log) -> Result<Base> {
        let mut request = Self::start_from(job, origin);
        let (plan, source) = self.resolve(job, &request).await?;
        let Described { id, digest, config } = self.read_config(job, &source, log).await?;
        let Some(snapshot) = plan.snapshot else {
            if let Origin::Image(image) = &mut request.origin {
                image.pull = PullPolicy::Missing;
            }
            request.build.digest = digest;
            let is_portable = !matches!(source, Source::Image(image) if image.is_host());
            return Ok(Base { request, id, config, is_portable });
        };
        let (id, is_portable) = (snapshot.id.to_string(), snapshot.is_portable);
        (request.origin, request.image_name) =
            (Origin::Snapshot(snapshot.id), Some(plan.sandbox.image));
        Ok(Base { request, id, config, is_portable })
    }

    pub(super) fn start_from(job: &Job, origin: Origin) -> StartRequest {
        StartRequest { origin, backend: Some(job.backend.name.clone()), ..job.sandbox.clone() }
    }

    /// Gives the last step's result. When `cancelled` completes, the build ends and cleans up.
    pub(super) async fn run(
        &self,
        job: &Job,
        log: &Log,
        cancelled: impl Future<Output = ()>,
    ) -> Result<CachedStep> {
        let is_shared = self.stored.is_configured()
            && job.backend.capabilities.build
            && job.bases.values().all(|base| base.is_portable);
        let hold = self.cache.hold(job, is_shared);
        let work = async {
            let built = tokio::select! {
                built = Box::pin(self.run_steps(job, &hold, log)) => built,
                () = cancelled => Err(Error::Conflict("the build was cancelled".into())),
            };
            job.background.close();
            job.background.wait().await;
            built
        };
        let built = tokio::select! { built = work => built, never = hold.keep_renewing() => match never {} };
        hold.release().await;
        built
    }

    /// Runs the last step on its base without saving anything, and gives the login that it leaves.
    pub(super) async fn try_out(&self, job: &Job, log: &Log) -> Result<Login> {
        let step =
            job.steps.last().and_then(|step| step.work.as_ref()).expect("the last step has work");
        for step in &job.steps {
            log.write(LineKind::Step, &step.title).await;
        }
        let starts = Vec::from_iter(job.bases.values().map(|base| base.request.clone()));
        let tried = self.runner.run(job, step, &starts, log).await.map(|(_, login)| login);
        job.background.close();
        job.background.wait().await;
        tried
    }

    async fn run_steps(&self, job: &Job, hold: &Hold, log: &Log) -> Result<CachedStep> {
        let (last, mut results) = (job.steps.len() - 1, hold.look_up(job).await?);
        // Equal builds wait here, so that the one that runs needs no result from another node.
        if results[last].is_none() && !job.is_fresh(last) {
            results[last] = hold.claim(last, log).await?;
        }
        let mut is_needed = Vec::from_iter((0..=last).map(|index| index == last));
        for index in (0..=last).rev() {
            results[index].take_if(|_| job.is_fresh(index));
            if is_needed[index] && results[index].is_none() {
                job.earlier_steps(index).for_each(|earlier| is_needed[earlier] = true);
            }
        }

        for (index, step) in job.steps.iter().enumerate() {
            log.write(LineKind::Step, &step.title).await;
            if is_needed[index] && results[index].is_none() {
                let equal =
                    (0..index).find(|&it| hold.key(it) == hold.key(index) && results[it].is_some());
                results[index] = match equal {
                    Some(earlier) => results[earlier].clone(),
                    None if job.is_fresh(index) => None,
                    None => hold.claim(index, log).await?,
                };
                if results[index].is_none() {
                    let built = self.build_step(job, index, &results, hold, log).await;
                    results[index] = Some(built.map_err(|error| blame(&step.title, error))?);
                    continue;
                }
            }
            if step.work.is_some() {
                log.write(LineKind::Note, "cached").await;
            }
        }
        Ok(results.pop().flatten().expect("the last step is always needed"))
    }

    async fn build_step(
        &self,
        job: &Job,
        index: usize,
        results: &[Option<CachedStep>],
        hold: &Hold,
        log: &Log,
    ) -> Result<CachedStep> {
        let start = |files: &Files| match files {
            Files::Empty => None,
            Files::Image(name) => Some(job.bases[name].request.clone()),
            Files::Step(earlier) => {
                let id = results[*earlier].as_ref()?.snapshot.id.clone();
                Some(Self::start_from(job, Origin::Snapshot(id)))
            }
        };
        let starts = Vec::from_iter(job.inputs(index).filter_map(start));
        let work = job.steps[index].work.as_ref().expect("only steps with work are needed");
        let (made, login) = match &work.actions[..] {
            [Action::Dockerfile(DockerfileAction::Configure(config), _)] => {
                (self.configure(job, starts.first(), config).await?, Login::default())
            }
            _ => {
                let (sandbox, login) = self.runner.run(job, work, &starts, log).await?;
                (self.runner.save(sandbox).await?, login)
            }
        };
        self.check_bases(job, index, log).await?;

        let step = CachedStep { snapshot: made.snapshot, login };
        let (is_last, snapshots, hold, mut durable) =
            (index + 1 == job.steps.len(), self.snapshots.clone(), hold.clone(), step.clone());
        let publish = async move {
            durable.snapshot = snapshots.make_durable(&durable.snapshot, is_last).await?;
            hold.publish(index, &durable, made.added_bytes).await.map(|()| durable)
        };
        if is_last {
            return publish.await;
        }
        // The next step need not wait for the disk.
        self.tasks.spawn(job.background.track_future(publish));
        Ok(step)
    }

    /// Saves the files that `start` would have, or none, with a new configuration.
    async fn configure(
        &self,
        job: &Job,
        start: Option<&StartRequest>,
        config: &ImageConfig,
    ) -> Result<Made> {
        let source = match start {
            Some(start) => Some(self.resolve(job, start).await?),
            None => None,
        };
        // An image has the defaults of any start, not the size of its build.
        let defaults = StartRequest { backend: Some(job.backend.name.clone()), ..scratch() };
        let mut record = self.planner.plan(&job.caller, &defaults).await?.sandbox;
        if let Some((Plan { sandbox, .. }, _)) = &source {
            (record.image, record.placement) = (sandbox.image.clone(), sandbox.placement.clone());
        }
        let snapshot = Snapshot {
            sandbox: None,
            backend: job.backend.name.clone(),
            node: self.backends.node_for(&job.backend),
            ..Snapshot::of(&record, SnapshotId::random(), Keeps::Files, now())
        };
        self.snapshots.derive(snapshot, source.as_ref().map(|(_, source)| source), config).await
    }

    /// Fails if a base of the step has changed since the keys were computed. The step would otherwise
    /// be cached as the result for the old base.
    async fn check_bases(&self, job: &Job, index: usize, log: &Log) -> Result<()> {
        for files in job.inputs(index) {
            if let Files::Image(name) = files
                && let Base { request, id, is_portable: true, .. } = &job.bases[name]
                && matches!(
                    (&request.origin, &request.build),
                    (Origin::Image(_), BuildStart { digest: None, .. })
                )
                && self.describe(job, request.origin.clone(), log).await?.id != *id
            {
                return Err(BackendError::retryable(format_args!(
                    "`{name}` was replaced during the build"
                ))
                .into());
            }
        }
        Ok(())
    }

    async fn resolve(&self, job: &Job, start: &StartRequest) -> Result<(Plan, Source)> {
        let plan = self.planner.plan(&job.caller, start).await?;
        let source = match &plan.snapshot {
            Some(snapshot) => {
                self.stored.source_on(&job.backend, snapshot, &Progress::default()).await?
            }
            None => plan.launch.source.clone(),
        };
        Ok((plan, source))
    }

    async fn read_config(&self, job: &Job, source: &Source, log: &Log) -> Result<Described> {
        let progress = Progress::default();
        let read =
            timeout(TIME_LIMIT, job.backend.driver.describe(source, job.caller.key(), &progress));
        let read =
            tokio::select! { read = read => read, never = log.follow(&progress) => match never {} };
        Ok(read
            .map_err(|_| BackendError::retryable("the image's pull took longer than an hour"))??)
    }
}

/// A start that stands for a build with no base image, for routing.
pub(super) fn scratch() -> StartRequest {
    let image = sandgate_model::Image { reference: "scratch".into(), ..Default::default() };
    StartRequest { origin: Origin::Image(image), ..StartRequest::default() }
}

/// Names the step, by the part of its title before the colon, in an error that is the step's own fault.
fn blame(title: &str, error: Error) -> Error {
    use sandgate_link::RefusalKind::{AlreadyExists, Invalid, NotFound, PermissionDenied};
    let step = title.split(':').next().unwrap_or_default();
    match error {
        Error::BuildFailed(ending) => Error::BuildFailed(format!("{step} {ending}")),
        Error::Refused(it)
            if matches!(it.kind, NotFound | AlreadyExists | Invalid | PermissionDenied) =>
        {
            Error::BuildFailed(format!("{step}: {it}"))
        }
        other => other,
    }
}
