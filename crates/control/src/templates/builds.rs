//! Building a template: its steps run in an ordinary sandbox, which is placed and billed like any other.

use std::{sync::Arc, time::Duration};

use sandgate_model::{
    Build, Contents, Keeps, Login, Sandbox, SandboxId, State, Template, TemplateId, TemplateName,
};
use tokio::sync::{mpsc, oneshot};

use super::steps::{BuildStep, Log, MAX_STEPS, Recipe};
use crate::{Caller, Control, Error, Origin, Result, StartRequest, now, upkeep::LEASE};

/// For the image's pull, and again for the steps.
const TIME_LIMIT: Duration = Duration::from_secs(3600);
const MAX_LOG_LINES: usize = 2 * MAX_STEPS;

impl Control {
    /// Returns once the build has begun.
    pub async fn build_template(
        self: &Arc<Self>,
        caller: &Caller,
        name: &TemplateName,
        id: &TemplateId,
        recipe: Recipe,
    ) -> Result<()> {
        recipe.check()?;
        let (waiting, caller) = (self.template_build(caller, name, id).await?, caller.clone());
        self.detached(|control| async move {
            let begun =
                Template { build: Build::Running { lease: now() + LEASE }, ..waiting.clone() };
            if waiting.build != Build::Waiting
                || !control.store.replace_template(&waiting, &begun).await?
            {
                return Err(Error::Conflict(format!("build {} has begun already", waiting.id)));
            }
            control.tasks.spawn(control.clone().carry_out(caller, begun, recipe));
            Ok(())
        })
        .await
    }

    pub async fn template_build(
        &self,
        caller: &Caller,
        name: &TemplateName,
        id: &TemplateId,
    ) -> Result<Template> {
        let found = self.templates(caller, name).await?.into_iter().find(|build| build.id == *id);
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
                self.drop_superseded(&caller, &ready).await;
            }
            (Some(unwanted), _) => drop(self.delete_snapshot(&caller, &unwanted).await),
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
        self: &Arc<Self>,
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
        let id = self.start(caller, request).await?.id;
        let built = async {
            let sandbox = self.await_start(caller, &id, log).await?;
            let site = self.site_of(&sandbox)?;
            if unchanged.is_none() && site.capabilities.snapshot < Some(Keeps::Files) {
                return Err(
                    site.unsupported("keep what a template's steps change; put it in the image")
                );
            }
            let handle = self.handle(caller, &id).await?;
            let steps = self.run_steps(&handle, &template.id, recipe, log);
            let late = |_| Error::invalid("steps", "they took longer than an hour");
            let login = tokio::time::timeout(TIME_LIMIT, steps).await.map_err(late)??;
            Ok(match unchanged {
                Some(reference) => (Contents::Image(reference), login),
                None => (Contents::Snapshot(self.snapshot(caller, &id).await?.id), login),
            })
        };
        let built = built.await;
        if let Err(error) = self.stop(caller, &id).await {
            tracing::warn!(sandbox = %id, ?error, "a build's sandbox is left to go idle");
        }
        built
    }

    async fn await_start(&self, caller: &Caller, id: &SandboxId, log: &Log) -> Result<Sandbox> {
        let mut said = None;
        log.send(format!("starting sandbox {id}")).ok();
        loop {
            let sandbox = self.settled(caller, id, Some(Duration::from_secs(1))).await?;
            match sandbox.state {
                State::Running => return Ok(sandbox),
                State::Paused | State::Stopped | State::Failed => {
                    return Err(Error::wrong_state(&sandbox));
                }
                _ => {}
            }
            if let Some(progress) =
                sandbox.detail.filter(|progress| said.as_ref() != Some(progress))
            {
                log.send(said.insert(progress).clone()).ok();
            }
        }
    }
}
