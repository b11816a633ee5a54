//! Turning images into templates, which are all that E2B starts from.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use reqwest::Method;
use sandgate_model::{Image, PullPolicy, Resources, SnapshotId};
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::{Semaphore, watch};

use super::{
    api::Api,
    config::E2bConfig,
    http::{self, found, send},
    image,
};
use crate::{BackendError, ErrorKind, Progress, error::Result, registry::Registries};

/// Names an existing template where an image is expected.
const NAMED: &str = "template:";
/// The prefix of the templates and snapshots that gateways create. Callers may not use these by name.
const BUILT: &str = "sg-";
const POLL: Duration = Duration::from_millis(250);
/// E2B's own limit is an hour.
const BUILD_TIMEOUT: Duration = Duration::from_secs(70 * 60);

pub(super) struct Templates {
    api: Arc<Api>,
    registries: Registries,
    slots: Semaphore,
    running: Mutex<HashMap<String, watch::Receiver<Stage>>>,
    ready: Mutex<HashSet<String>>,
}

#[derive(Clone)]
enum Stage {
    Building(String),
    Done(Result<()>),
}

/// A template that an image would be built into.
#[derive(Clone)]
pub(super) struct Recipe {
    pub name: String,
    pub image: Image,
    cpus: u32,
    memory_mb: u64,
}

pub(super) enum Template {
    Existing(String),
    Built(Recipe),
}

impl Template {
    /// The name follows from all that goes into a build, so every gateway on the account finds it again.
    /// A login is part of it, so only who has the login can name a private image's template.
    pub(super) fn of(image: &Image, owner: Option<&str>, size: &Resources) -> Result<Self> {
        match image.reference.strip_prefix(NAMED) {
            Some(name) if is_reserved(name) => Err(BackendError::permanent(
                "name the image, not the template that was built from it",
            )),
            Some(name) => Ok(Self::Existing(name.to_owned())),
            None => {
                let (cpus, memory_mb) = (size.millicpus / 1000, size.memory.0 >> 20);
                let login = image
                    .credentials
                    .as_ref()
                    .map(|login| (owner, &login.username, &login.password));
                let recipe = json!([image::parse(image)?.whole(), cpus, memory_mb, login]);
                let name =
                    format!("{BUILT}{}", hex::encode(&Sha256::digest(recipe.to_string())[..16]));
                Ok(Self::Built(Recipe { name, image: image.clone(), cpus, memory_mb }))
            }
        }
    }

    pub(super) fn name(&self) -> &str {
        match self {
            Self::Existing(name) | Self::Built(Recipe { name, .. }) => name,
        }
    }
}

/// The name that a snapshot gets on E2B, by which it can be deleted even if E2B's reply was lost.
pub(super) fn snapshot_name(id: &SnapshotId) -> String {
    format!("{BUILT}snapshot-{id}")
}

/// Whether a gateway created the template `name`. E2B ignores case and accepts a `team/` prefix.
fn is_reserved(name: &str) -> bool {
    name.split('/').any(|part| part.trim().to_lowercase().starts_with(BUILT))
}

#[derive(Deserialize)]
struct Added {
    #[serde(rename = "templateID")]
    template: String,
    #[serde(rename = "buildID")]
    build: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    status: String,
    log_entries: Vec<Note>,
    reason: Option<Note>,
}

#[derive(Deserialize)]
struct Note {
    message: String,
}

impl Templates {
    pub(super) fn new(api: Arc<Api>, config: &E2bConfig) -> Arc<Self> {
        Arc::new(Self {
            api,
            registries: config.registries(),
            slots: Semaphore::new(config.builds_at_once.get() as usize),
            running: Mutex::default(),
            ready: Mutex::default(),
        })
    }

    /// A first build that fails is deleted, so a name that exists is ready, or being built by another gateway.
    pub(super) async fn exists(&self, name: &str) -> Result<bool> {
        if self.ready.lock().contains(name) {
            return Ok(true);
        }
        if self.is_building(name) {
            return Ok(false);
        }
        self.is_known_to_e2b(name).await
    }

    pub(super) fn is_building(&self, name: &str) -> bool {
        self.running.lock().contains_key(name)
    }

    pub(super) fn note_ready(&self, name: &str) {
        self.ready.lock().insert(name.to_owned());
    }

    /// Joins the build that is running, or begins one. It goes on if this is cancelled.
    pub(super) async fn build(
        self: &Arc<Self>,
        recipe: &Recipe,
        progress: &Progress,
    ) -> Result<()> {
        let begin = || {
            let (stage, watching) = watch::channel(Stage::Building("waiting for its turn".into()));
            let (templates, recipe) = (self.clone(), recipe.clone());
            tokio::spawn(async move {
                let outcome = templates.run(&recipe, &stage).await;
                templates.running.lock().remove(&recipe.name);
                stage.send_replace(Stage::Done(outcome));
            });
            watching
        };
        let mut stage =
            self.running.lock().entry(recipe.name.clone()).or_insert_with(begin).clone();
        loop {
            match stage.borrow_and_update().clone() {
                Stage::Done(outcome) => return outcome,
                Stage::Building(line) => {
                    progress.send_replace(format!("building an E2B template: {line}"))
                }
            };
            stage.changed().await.map_err(BackendError::retryable)?;
        }
    }

    async fn is_known_to_e2b(&self, name: &str) -> Result<bool> {
        Ok(found(send(self.api.request(Method::GET, &["templates", "aliases", name])).await)?
            .is_some())
    }

    async fn run(&self, recipe: &Recipe, stage: &watch::Sender<Stage>) -> Result<()> {
        let _slot = self.slots.acquire().await;
        let Recipe { name, image, cpus, memory_mb } = recipe;
        let step = image::note_settings(image, &self.registries).await?;
        let is_first = !self.is_known_to_e2b(name).await?;
        let add = json!({"name": name, "cpuCount": cpus, "memoryMB": memory_mb});
        let added: Added = http::json(
            send(self.api.request(Method::POST, &["v3", "templates"]).json(&add)).await?,
        )
        .await?;

        let mut build = json!({
            "fromImage": image.reference,
            "force": image.pull == PullPolicy::Always,
            "steps": [{"type": "RUN", "args": [step, "root"], "force": false}],
        });
        if let Some(login) = &image.credentials {
            build["fromImageRegistry"] =
                json!({"type": "registry", "username": login.username, "password": login.password});
        }
        let built = async {
            let path = ["v2", "templates", &added.template, "builds", &added.build];
            send(self.api.request(Method::POST, &path).json(&build)).await?;
            let late = |_| BackendError::permanent("it did not finish");
            tokio::time::timeout(BUILD_TIMEOUT, self.follow(&added, stage)).await.map_err(late)?
        };
        let Err(error) = built.await else {
            self.note_ready(name);
            return Ok(());
        };
        if is_first && let Err(error) = self.api.delete_template(&added.template).await {
            tracing::warn!(template = name, %error, "a failed template is left over");
        }
        Err(BackendError {
            message: format!("E2B could not build `{}`: {error}", image.reference),
            ..error
        })
    }

    async fn follow(&self, added: &Added, stage: &watch::Sender<Stage>) -> Result<()> {
        let path = ["templates", &added.template, "builds", &added.build, "status"];
        let mut lines_read = 0;
        loop {
            tokio::time::sleep(POLL).await;
            let poll = self
                .api
                .request(Method::GET, &path)
                .query(&[("logsOffset", lines_read), ("limit", 100)]);
            let mut status: Status = match async { http::json(send(poll).await?).await }.await {
                Ok(status) => status,
                Err(error) if error.kind == ErrorKind::Permanent => return Err(error),
                // The build goes on, whether or not it can be seen.
                Err(_) => continue,
            };
            lines_read += status.log_entries.len();
            if let Some(line) = status.log_entries.pop() {
                stage.send_replace(Stage::Building(line.message));
            }
            match status.status.as_str() {
                "ready" => return Ok(()),
                "error" => {
                    return Err(BackendError::permanent(
                        status.reason.map_or("no reason was given".into(), |reason| reason.message),
                    ));
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_cannot_start_from_a_snapshot_by_its_name_on_e2b() {
        let start_from = |name: &str| {
            let image = Image { reference: format!("template:{name}"), ..Image::default() };
            Template::of(&image, None, &Resources::default())
        };
        let name = snapshot_name(&SnapshotId::random());
        for spelling in
            [format!(" {name}"), name.to_uppercase(), format!("team/{name}:default"), name]
        {
            assert!(start_from(&spelling).is_err(), "{spelling}");
        }
        assert!(start_from("team/msg-queue:default").is_ok());
    }
}
