//! Building a template: its steps run in an ordinary sandbox, which is placed and billed like any other.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_model::{
    Build, Contents, Keeps, Login, Sandbox, SandboxId, Template, TemplateId, TemplateName,
    lifecycle::LEASE,
};
use sandgate_store::Store;
use tokio::sync::{mpsc, oneshot};

use super::{
    build_steps::{BuildStep, FailedOutputs, Log, MAX_STEPS, Recipe},
    snapshots::Snapshots,
    templates::Templates,
};
use crate::{
    Error, Result,
    auth::Caller,
    backends::Backends,
    lifecycle::{Records, Starts, Stops},
    now,
    sandbox::Sandboxes,
    scheduler::{Origin, StartRequest},
    tasks::Tasks,
};

/// For the image's pull, and again for the steps.
const TIME_LIMIT: Duration = Duration::from_secs(3600);
const MAX_LOG_LINES: usize = 2 * MAX_STEPS;

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Builds {
    store: Store,
    backends: Arc<Backends>,
    records: Arc<Records>,
    starts: Arc<Starts>,
    stops: Arc<Stops>,
    sandboxes: Arc<Sandboxes>,
    snapshots: Arc<Snapshots>,
    templates: Arc<Templates>,
    tasks: Tasks,
    #[new(default)]
    failed_outputs: FailedOutputs,
}

impl Builds {
    /// Returns once the build has begun.
    pub async fn begin(
        self: &Arc<Self>,
        caller: &Caller,
        name: &TemplateName,
        id: &TemplateId,
        recipe: Recipe,
    ) -> Result<()> {
        recipe.check()?;
        let (waiting, caller) = (self.get(caller, name, id).await?, caller.clone());
        let begin = |this: Arc<Self>| async move {
            let begun =
                Template { build: Build::Running { lease: now() + LEASE }, ..waiting.clone() };
            if waiting.build != Build::Waiting
                || !this.store.replace_template(&waiting, &begun).await?
            {
                return Err(Error::Conflict(format!("build {} has begun already", waiting.id)));
            }
            this.tasks.spawn(this.clone().carry_out(caller, begun, recipe));
            Ok(())
        };
        self.tasks.detach(self, begin).await
    }

    pub async fn get(
        &self,
        caller: &Caller,
        name: &TemplateName,
        id: &TemplateId,
    ) -> Result<Template> {
        let found =
            self.templates.named(caller, name).await?.into_iter().find(|build| build.id == *id);
        let mut template = found.ok_or_else(|| Error::not_found("build", id))?;
        match &mut template.build {
            Build::Running { lease } if *lease < now() => {
                template.build = Build::Failed("the gateway that was building it went away".into());
            }
            Build::Failed(cause) => {
                cause.extend(self.failed_outputs.of(id).map(|output| format!(":\n{output}")));
            }
            _ => {}
        }
        Ok(template)
    }

    async fn carry_out(self: Arc<Self>, caller: Caller, begun: Template, recipe: Recipe) {
        let ((log, lines), (finish, finished)) = (mpsc::unbounded_channel(), oneshot::channel());
        let build = async {
            let built = self.build(&caller, &begun, recipe, &log).await;
            let snapshot = match &built {
                Ok((Contents::Snapshot(id), _)) => Some(id.clone()),
                _ => None,
            };
            finish.send(built).ok();
            snapshot
        };
        match tokio::join!(build, self.keep_record(begun.clone(), lines, finished)) {
            (_, Some(ready @ Template { build: Build::Ready(_), .. })) => {
                self.templates.drop_superseded(&caller, &ready).await;
            }
            (Some(unwanted), _) => drop(self.snapshots.delete(&caller, &unwanted).await),
            (None, _) => {}
        }
    }

    /// Writes the log, the lease and the outcome. Gives up if the template is deleted meanwhile.
    async fn keep_record(
        &self,
        mut stored: Template,
        mut lines: mpsc::UnboundedReceiver<String>,
        mut finished: oneshot::Receiver<Result<(Contents, Login)>>,
    ) -> Option<Template> {
        let mut next = stored.clone();
        while matches!(next.build, Build::Running { .. }) {
            next.build = tokio::select! {
                biased;
                Some(line) = lines.recv() => {
                    next.log.extend((next.log.len() < MAX_LOG_LINES).then(|| (now(), line)));
                    Build::Running { lease: now() + LEASE }
                }
                built = &mut finished => match built.ok()? {
                    Ok((contents, login)) => {
                        next.login = login;
                        Build::Ready(contents)
                    }
                    Err(error) => Build::Failed(error.to_string()),
                },
                () = tokio::time::sleep(LEASE / 4) => Build::Running { lease: now() + LEASE },
            };
            match self.store.replace_template(&stored, &next).await {
                Ok(true) => stored = next.clone(),
                Ok(false) => return None,
                Err(error) => {
                    tracing::warn!(template = next.name, ?error, "a build is not on record")
                }
            }
        }
        Some(stored)
    }

    async fn build(
        &self,
        caller: &Caller,
        template: &Template,
        mut recipe: Recipe,
        log: &Log,
    ) -> Result<(Contents, Login)> {
        let base = std::mem::take(&mut recipe.base);
        let changes_files =
            |step: &BuildStep| matches!(step, BuildStep::Run { .. } | BuildStep::Folder(_));
        let unchanged = match &base.origin {
            Origin::Image(image) if !recipe.steps.iter().any(changes_files) => {
                Some(image.reference.clone())
            }
            _ => None,
        };
        let request = StartRequest {
            cpus: template.cpus.or(base.cpus),
            memory: template.memory.or(base.memory),
            startup_timeout: Some(TIME_LIMIT),
            idle_timeout: Some(3 * LEASE),
            ..base
        };
        let id = self.starts.start(caller, request).await?.id;
        let built = async {
            let sandbox = self.await_start(caller, &id, log).await?;
            let backend = self.backends.of(&sandbox)?;
            let is_able =
                unchanged.is_some() || backend.capabilities.snapshot >= Some(Keeps::Files);
            backend.require(is_able, "keep what a template's steps change; put it in the image")?;
            let handle = self.sandboxes.handle(caller, &id).await?;
            let steps =
                recipe.run(&handle, log, |output| self.failed_outputs.keep(&template.id, output));
            let late = |_| Error::invalid("steps", "they took longer than an hour");
            let login = tokio::time::timeout(TIME_LIMIT, steps).await.map_err(late)??;
            Ok(match unchanged {
                Some(reference) => (Contents::Image(reference), login),
                None => (
                    Contents::Snapshot(self.snapshots.take(caller, &id, Keeps::Files).await?.id),
                    login,
                ),
            })
        };
        let built = built.await;
        if let Err(error) = self.stops.stop(caller, &id).await {
            tracing::warn!(sandbox = %id, ?error, "a build's sandbox is left to go idle");
        }
        built
    }

    async fn await_start(&self, caller: &Caller, id: &SandboxId, log: &Log) -> Result<Sandbox> {
        let write = |line: &str| drop(log.send(line.to_owned()));
        write(&format!("starting sandbox {id}"));
        let running = self.records.running(caller, id);
        let Some(start) = self.records.pending_start(caller, id) else { return running.await };
        tokio::select! {
            running = running => running,
            never = start.show_progress(Duration::from_secs(1), write) => match never {},
        }
    }
}
