//! Building an image from a Dockerfile, while its caller reads the log.

use std::{collections::BTreeMap, io::ErrorKind, sync::Arc};

use derive_new::new;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use sandgate_backends::{BackendError, download_file};
use sandgate_dockerfile::{Context, Dockerfile, Inputs, Need, Plan, Unplanned};
use sandgate_link::Payload;
use sandgate_model::{
    Build, Contents, Image, ImageConfig, PullPolicy, Snapshot, Template, TemplateName,
};
use tokio::{sync::oneshot, task::spawn_blocking};
use tokio_util::{
    io::{StreamReader, SyncIoBridge},
    sync::CancellationToken,
};

use super::{
    builder::{Action, Builder, Job, LineKind, Log, LogLine, scratch},
    templates::Templates,
};
use crate::{
    Error, Result,
    auth::Caller,
    backends::ConfiguredBackend,
    now,
    scheduler::{Kept, Origin, Quotas, StartRequest, check_not_stored},
    settings::BuildSettings,
    tasks::Tasks,
};

/// The most images and URLs that one Dockerfile may name, since it is planned again after each.
const MAX_NEEDS: usize = 64;

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct DockerfileBuilds {
    builder: Arc<Builder>,
    templates: Arc<Templates>,
    quotas: Arc<Quotas>,
    settings: Arc<BuildSettings>,
    tasks: Tasks,
}

pub struct DockerfileBuild {
    pub name: String,
    /// A path in the context.
    pub dockerfile: String,
    pub args: BTreeMap<String, String>,
    pub target: Option<String>,
    pub no_cache: bool,
    pub pull: PullPolicy,
    /// The backend, size and tags of the steps' sandboxes.
    pub sandbox: StartRequest,
}

pub enum BuildEvent {
    Line(LogLine),
    /// The last event of a build that succeeds.
    Built(Box<(Template, Snapshot, ImageConfig)>),
}

impl DockerfileBuilds {
    /// Returns once the context, a tar archive, has been read and the Dockerfile parsed. Dropping the
    /// stream cancels the build.
    pub async fn build(
        self: &Arc<Self>,
        caller: &Caller,
        mut build: DockerfileBuild,
        context: Payload,
    ) -> Result<BoxStream<'static, Result<BuildEvent>>> {
        let name = checked_name(&build.name)?;
        build.sandbox = StartRequest { origin: scratch().origin, ..build.sandbox };
        build.sandbox.build.is_for_dockerfile = true;
        build.sandbox.check()?;
        let (dockerfile, inputs) = self.read(&build, context).await?;

        let ((log, mut lines), (report, outcome)) = (Log::new(), oneshot::channel());
        let (this, caller, cancel) = (self.clone(), caller.clone(), CancellationToken::new());
        let cancel_on_drop = cancel.clone().drop_guard();
        self.tasks.spawn(async move {
            let built = async {
                let _claim = this.quotas.claim(caller.key(), Kept::Snapshots).await?;
                let planned = cancel
                    .run_until_cancelled(this.plan(&caller, &build, dockerfile, inputs, &log));
                let (job, config) = planned
                    .await
                    .ok_or_else(|| Error::Conflict("the build was cancelled".into()))??;
                let snapshot = this.builder.run(&job, &log, cancel.cancelled()).await?.snapshot;
                let template = this.name(&caller, name, &snapshot).await?;
                Ok(BuildEvent::Built((template, snapshot, config).into()))
            };
            report.send(built.await).ok();
        });
        let lines =
            stream::poll_fn(move |cx| lines.poll_recv(cx)).map(|line| Ok(BuildEvent::Line(line)));
        let last = async move {
            let _cancel_on_drop = cancel_on_drop;
            outcome
                .await
                .unwrap_or_else(|_| Err(Error::OutcomeUnknown("the build broke off".into())))
        };
        Ok(lines.chain(stream::once(last)).boxed())
    }

    async fn read(
        &self,
        build: &DockerfileBuild,
        archive: Payload,
    ) -> Result<(Dockerfile, Inputs)> {
        let (archive, limit) =
            (SyncIoBridge::new(StreamReader::new(archive)), self.settings.max_context);
        let (path, args, target) =
            (build.dockerfile.clone(), build.args.clone(), build.target.clone());
        let read = move || {
            let mut context =
                Context::read(archive, limit).map_err(|error| match error.kind() {
                    ErrorKind::Other => Error::Upload(error),
                    ErrorKind::StorageFull
                    | ErrorKind::ReadOnlyFilesystem
                    | ErrorKind::NotFound => BackendError::retryable(format_args!(
                        "cannot write to the gateway's TMPDIR: {error}"
                    ))
                    .into(),
                    _ => Error::invalid("context", error),
                })?;
            let text =
                context.take_dockerfile(&path).map_err(|cause| Error::invalid("context", cause))?;
            let dockerfile = Dockerfile::parse(&text).map_err(invalid_dockerfile)?;
            Ok((dockerfile, Inputs { context, args, target, images: Default::default() }))
        };
        spawn_blocking(read).await?
    }

    /// Plans the build, and fetches what planning asks for until it needs nothing more.
    async fn plan(
        &self,
        caller: &Caller,
        build: &DockerfileBuild,
        dockerfile: Dockerfile,
        mut inputs: Inputs,
        log: &Log,
    ) -> Result<(Job, ImageConfig)> {
        let (dockerfile, mut job) = (Arc::new(dockerfile), None);
        for _ in 0..=MAX_NEEDS {
            let file = dockerfile.clone();
            let planned;
            (planned, inputs) = spawn_blocking(move || (file.plan(&inputs), inputs)).await?;
            let origin = match &planned {
                Err(Unplanned::Needs { need: Need::Image(name), .. }) => Origin::Image(Image {
                    reference: name.clone(),
                    pull: build.pull,
                    ..Image::default()
                }),
                _ => scratch().origin,
            };
            let (line, need) = match planned {
                Err(Unplanned::Needs { line, need }) => (line, need),
                Err(Unplanned::Invalid(error)) => return Err(invalid_dockerfile(error)),
                Ok(plan) => {
                    let job = self.job(job, caller, build, &origin).await?;
                    return Ok(complete(job, plan, inputs.context, log).await);
                }
            };
            match need {
                Need::Image(name) => {
                    let existing = job.take();
                    let job = job.insert(self.job(existing, caller, build, &origin).await?);
                    let base =
                        self.builder.describe(job, origin, log).await.map_err(at_line(line))?;
                    inputs.images.insert(name.clone(), base.config.clone());
                    job.bases.insert(name, base);
                }
                Need::Url(url) => {
                    inputs = self.download(inputs, url).await.map_err(at_line(line))?
                }
            }
        }
        Err(Error::invalid("Dockerfile", format_args!("it may name {MAX_NEEDS} images and URLs")))
    }

    /// Makes the job unless it exists. Its backend is chosen as for a start from `origin`.
    async fn job(
        &self,
        job: Option<Job>,
        caller: &Caller,
        build: &DockerfileBuild,
        origin: &Origin,
    ) -> Result<Job> {
        if let Some(job) = job {
            return Ok(job);
        }
        let start = StartRequest { origin: origin.clone(), ..build.sandbox.clone() };
        let can_build =
            |it: &ConfiguredBackend| it.require_saving(it.capabilities.build, "build a Dockerfile");
        let backend = self.builder.choose_backend(caller, &start, can_build).await?;
        Ok(Job {
            fresh_from: build.no_cache.then_some(0),
            ..Job::new(caller, backend, build.sandbox.clone())
        })
    }

    async fn download(&self, mut inputs: Inputs, url: String) -> Result<Inputs> {
        let explain = |error: BackendError| BackendError {
            message: format!("cannot download: {error}"),
            ..error
        };
        let content = download_file(&url, &self.settings.private_hosts).await.map_err(explain)?;
        let content = SyncIoBridge::new(StreamReader::new(content));
        let store = move || inputs.context.add_download(url, content).map(|()| inputs);
        Ok(spawn_blocking(store).await?.map_err(|error| explain(BackendError::permanent(error)))?)
    }

    async fn name(
        &self,
        caller: &Caller,
        name: TemplateName,
        snapshot: &Snapshot,
    ) -> Result<Template> {
        // E2B's dialect has another word for the tag that a bare name stands for.
        let is_latest = name.tag.as_deref() == Some(TemplateName::LATEST_TAG);
        let more_tags = Vec::from_iter(is_latest.then(|| TemplateName::DEFAULT_TAG.to_owned()));
        let template = Template {
            build: Build::Ready(Contents::Snapshot(snapshot.id.clone())),
            is_image: true,
            ..Template::new(caller.key(), name, more_tags, now())
        };
        self.templates.insert_ready(&template).await.map(|()| template)
    }
}

async fn complete(mut job: Job, plan: Plan, context: Context, log: &Log) -> (Job, ImageConfig) {
    for name in &plan.unused_args {
        log.write(LineKind::Note, format!("no ARG uses the build argument {name}")).await;
    }
    let context = Arc::new(context);
    job.set_steps(plan.steps, |action| Action::Dockerfile(action, context.clone()));
    (job, plan.config)
}

fn checked_name(name: &str) -> Result<TemplateName> {
    let image = Image { reference: name.into(), ..Image::default() };
    check_not_stored(&image)?;
    let name = TemplateName::of_image(name).map_err(|cause| Error::invalid("name", cause))?;
    match name.name.as_str() {
        "host" | "scratch" => {
            Err(Error::invalid("name", format_args!("`{}` is reserved", name.name)))
        }
        _ => Ok(name),
    }
}

fn invalid_dockerfile(error: sandgate_dockerfile::Error) -> Error {
    Error::invalid("Dockerfile", error)
}

fn at_line(line: usize) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::Backend(it) => BackendError { message: format!("line {line}: {it}"), ..it }.into(),
        Error::Invalid(cause) => Error::invalid("Dockerfile", format_args!("line {line}: {cause}")),
        other => other,
    }
}
