//! Building an E2B template. Its caller polls any replica, so its state and log are in the database.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use jiff::Timestamp;
use sandgate_model::{
    Build, Contents, Keeps, Login, SnapshotId, Template, TemplateId, TemplateName, lifecycle::LEASE,
};
use sandgate_store::{Replaced, Store};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    builder::{Action, Base, Builder, Job, LineKind, Log, LogLine},
    recipe::{BASE, Recipe},
    snapshots::expired,
    templates::Templates,
};
use crate::{
    Error, Result,
    auth::Caller,
    backends::ConfiguredBackend,
    now,
    scheduler::{Kept, Origin, Quotas, StartRequest},
    tasks::Tasks,
};

const WRITE_LOG_EVERY: Duration = Duration::from_millis(250);
/// Of a longer log, only each step's name and the last lines of output are kept.
const MAX_LOG_BYTES: usize = 256 << 10;
/// How many lines of a failed step's output its cause quotes.
const QUOTED_LINES: usize = 20;

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct TemplateBuilds {
    store: Store,
    builder: Arc<Builder>,
    templates: Arc<Templates>,
    quotas: Arc<Quotas>,
    tasks: Tasks,
}

impl TemplateBuilds {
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
                || this.store.replace_template(&waiting, &begun).await? != Replaced::Yes
            {
                return Err(Error::Conflict(format!("build {} has begun already", waiting.id)));
            }
            this.tasks.spawn(this.clone().carry_out(caller, begun, recipe));
            Ok(())
        };
        self.tasks.detach(self, begin).await
    }

    /// The record, with the log filled in.
    pub async fn get(
        &self,
        caller: &Caller,
        name: &TemplateName,
        id: &TemplateId,
    ) -> Result<Template> {
        let found =
            self.templates.named(caller, name).await?.into_iter().find(|build| build.id == *id);
        let mut template = found.ok_or_else(|| Error::not_found("build", id))?;
        let log: Vec<(Timestamp, LogLine)> = self.store.build_log(id).await?;
        match &mut template.build {
            Build::Running { lease } if *lease < now() => {
                template.build = Build::Failed("the gateway that was building it went away".into());
            }
            Build::Failed(cause) => {
                let output = log.iter().rev().take_while(|(_, line)| line.kind == LineKind::Output);
                let quoted = &log[log.len() - output.take(QUOTED_LINES).count()..];
                cause.extend((!quoted.is_empty()).then_some(':'));
                cause.extend(quoted.iter().flat_map(|(_, line)| ["\n", &line.text]));
            }
            _ => {}
        }
        template.log.extend(log.into_iter().map(|(at, line)| (at, line.text)));
        Ok(template)
    }

    async fn carry_out(self: Arc<Self>, caller: Caller, begun: Template, recipe: Recipe) {
        let ((log, lines), deleted, done) =
            (Log::new(), CancellationToken::new(), CancellationToken::new());
        let build = async { self.build(&caller, &begun, recipe, &{ log }, &deleted).await };
        let work = async {
            let _done = done.clone().drop_guard();
            tokio::join!(build, self.write_log(&begun.id, lines)).0
        };
        let (built, stored) = tokio::join!(work, self.renew_lease(begun.clone(), &done, &deleted));
        let mut ended = Template { finished_at: Some(now()), ..stored.clone() };
        ended.build = match built {
            Ok((contents, login)) => {
                ended.login = login;
                Build::Ready(contents)
            }
            Err(error) => Build::Failed(error.to_string()),
        };
        loop {
            match self.store.replace_template(&stored, &ended).await {
                Ok(Replaced::Yes) => return self.templates.drop_superseded_by(&ended).await,
                Ok(Replaced::Outdated) => return,
                Ok(Replaced::SnapshotGone) => ended.build = Build::Failed(expired().to_string()),
                Err(error) => {
                    return tracing::warn!(
                        template = ended.name,
                        ?error,
                        "a build is not on record"
                    );
                }
            }
        }
    }

    /// Runs until `done`, and returns the record as it is stored. Cancels `deleted` if it is gone.
    async fn renew_lease(
        &self,
        mut stored: Template,
        done: &CancellationToken,
        deleted: &CancellationToken,
    ) -> Template {
        while done.run_until_cancelled(sleep(LEASE / 4)).await.is_some() {
            let renewed =
                Template { build: Build::Running { lease: now() + LEASE }, ..stored.clone() };
            match self.store.replace_template(&stored, &renewed).await {
                Ok(Replaced::Yes) => stored = renewed,
                Ok(_) => deleted.cancel(),
                Err(error) => {
                    tracing::warn!(template = stored.name, ?error, "a build's lease is not renewed")
                }
            }
        }
        stored
    }

    /// Runs until the log is dropped.
    async fn write_log(&self, id: &TemplateId, mut lines: mpsc::Receiver<LogLine>) {
        let (mut batch, mut number, mut bytes) = (Vec::new(), 0, 0);
        let (mut held_back, mut is_open) = (std::collections::VecDeque::new(), true);
        while is_open {
            let deadline = Instant::now() + WRITE_LOG_EVERY;
            while is_open && let Ok(next) = timeout_at(deadline, lines.recv()).await {
                let Some(mut line) = next else {
                    batch.extend(held_back.drain(..));
                    is_open = false;
                    continue;
                };
                bytes += line.text.len() + size_of::<Timestamp>();
                if bytes <= MAX_LOG_BYTES || line.kind == LineKind::Step {
                    line.text.truncate(line.text.floor_char_boundary(MAX_LOG_BYTES / 32));
                    held_back.clear();
                    batch.push((now(), line));
                } else {
                    held_back.push_back((now(), line));
                    held_back.drain(..held_back.len().saturating_sub(QUOTED_LINES));
                }
            }
            // A batch that could not be written goes out with the next.
            if !batch.is_empty()
                && self.store.put_log_batch(id, number, &batch, now()).await.is_ok()
            {
                (batch, number) = (Vec::new(), number + 1);
            }
        }
    }

    async fn build(
        &self,
        caller: &Caller,
        template: &Template,
        recipe: Recipe,
        log: &Log,
        deleted: &CancellationToken,
    ) -> Result<(Contents, Login)> {
        let unchanged = match &recipe.base.origin {
            Origin::Image(image) if !recipe.changes_files() => Some(image.reference.clone()),
            _ => None,
        };
        let (cpus, memory) =
            (template.cpus.or(recipe.base.cpus), template.memory.or(recipe.base.memory));
        let start = StartRequest { cpus, memory, ..recipe.base.clone() };
        let is_able = |it: &ConfiguredBackend| match unchanged {
            Some(_) => Ok(()),
            None => it.require_saving(
                it.capabilities.snapshot >= Some(Keeps::Files),
                "keep what a template's steps change",
            ),
        };
        let backend = self.builder.choose_backend(caller, &start, is_able).await?;
        let mut job =
            Job { fresh_from: recipe.fresh_from, ..Job::new(caller, backend, start.clone()) };
        job.set_steps(recipe.plan(), Action::Recipe);

        let described = match unchanged {
            Some(_) => None,
            None => self.builder.describe(&job, start.origin.clone(), log).await.ok(),
        };
        // Nodes may be able to pull what the gateway cannot read. Such a base counts as new each time.
        let base = described.unwrap_or_else(|| Base {
            request: Builder::start_from(&job, start.origin.clone()),
            id: match &start.origin {
                Origin::Snapshot(id) => id.to_string(),
                Origin::Image(_) => SnapshotId::random().to_string(),
            },
            config: Default::default(),
            is_portable: false,
        });
        job.bases.insert(BASE.into(), base);
        if let Some(reference) = unchanged {
            return Ok((Contents::Image(reference), self.builder.try_out(&job, log).await?));
        }
        let _claim = self.quotas.claim(caller.key(), Kept::Snapshots).await?;
        let built = self.builder.run(&job, log, deleted.cancelled()).await?;
        Ok((Contents::Snapshot(built.snapshot.id), built.login))
    }
}
