//! Builds E2B templates from images, because E2B can start a sandbox only from a template.
//!
//! Starting a build cancels any other build of the same template. A gateway therefore follows a
//! build that another gateway has under way. It never deletes a template whose build failed, because
//! another gateway may just have begun to build it again.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use reqwest::Method;
use sandgate_model::{Image, PullPolicy, RegistryLogin, Resources, SnapshotId};
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};

use super::{
    api::Api,
    config::E2bConfig,
    http::{self, send},
    image,
};
use crate::{
    BackendError, ErrorKind, Progress,
    error::Result,
    registry::{self, Registries},
};

/// An image reference with this prefix names an existing template.
pub(super) const TEMPLATE_PREFIX: &str = "template:";
/// The prefix of the templates and snapshots that gateways create. Callers may not use these by name.
const RESERVED_PREFIX: &str = "sg-";
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Slightly longer than E2B's own limit of one hour.
const BUILD_TIMEOUT: Duration = Duration::from_secs(70 * 60);
/// A gateway starts a build straight after registering it. If the build is still waiting after this
/// long, that gateway is assumed to have died.
const WAITING_TIMEOUT: Duration = Duration::from_secs(10);
/// How often one gateway starts or follows a build, if the builds keep being cancelled.
const BUILD_ATTEMPTS: u32 = 6;
/// Parts of the messages in which E2B says that another build of the template displaced this build.
/// E2B writes both "cancelled" and "canceled".
const DISPLACED: [&str; 2] = ["build was cancel", "build is not in waiting state"];

pub(super) struct Templates {
    api: Arc<Api>,
    registries: Registries,
    slots: Semaphore,
    running: Mutex<HashMap<String, watch::Receiver<BuildState>>>,
    ready: Mutex<HashSet<String>>,
}

enum BuildEnd {
    Ready,
    /// Another gateway registered the build and did not start it.
    NeverStarted,
}

#[derive(Clone)]
enum BuildState {
    Building(String),
    ActionOutcome(Result<()>),
}

/// The inputs for building a template from an image.
#[derive(Clone)]
pub(super) struct BuildSpec {
    pub name: String,
    pub image: Image,
    cpus: u32,
    memory_mb: u64,
}

pub(super) enum Template {
    Existing(String),
    Built(BuildSpec),
}

impl Template {
    /// Chooses the template for an image. The name is a hash of the build's inputs, so every
    /// gateway on the account finds the same template. The inputs include the registry login, so
    /// only a caller who has that login can use a private image's template.
    pub(super) fn of(image: &Image, owner: Option<&str>, size: &Resources) -> Result<Self> {
        match image.reference.strip_prefix(TEMPLATE_PREFIX) {
            Some(name) if is_reserved(name) => Err(BackendError::permanent(
                "name the image, not the template that was built from it",
            )),
            Some(name) => Ok(Self::Existing(name.to_owned())),
            None => {
                let (cpus, memory_mb) = (size.millicpus / 1000, size.memory.0 >> 20);
                let login = image.credentials.as_ref().map(|login| match login {
                    RegistryLogin::Caller(it) => json!([owner, it.username, it.password]),
                    RegistryLogin::Operator(it) => json!(it.id()),
                    RegistryLogin::Storage(_) => json!("storage"),
                });
                let spec = json!([image::parse(image)?.whole(), cpus, memory_mb, login]);
                let name = format!(
                    "{RESERVED_PREFIX}{}",
                    hex::encode(&Sha256::digest(spec.to_string())[..16])
                );
                Ok(Self::Built(BuildSpec { name, image: image.clone(), cpus, memory_mb }))
            }
        }
    }

    pub(super) fn name(&self) -> &str {
        match self {
            Self::Existing(name) | Self::Built(BuildSpec { name, .. }) => name,
        }
    }
}

/// The name that a snapshot gets on E2B, by which it can be deleted even if E2B's reply was lost.
pub(super) fn snapshot_name(id: &SnapshotId) -> String {
    format!("{RESERVED_PREFIX}snapshot-{id}")
}

/// Whether a gateway created the template `name`. E2B ignores case and accepts a `team/` prefix.
fn is_reserved(name: &str) -> bool {
    name.split('/').any(|part| part.trim().to_lowercase().starts_with(RESERVED_PREFIX))
}

#[derive(Deserialize)]
struct BuildIds {
    #[serde(rename = "templateID")]
    template: String,
    #[serde(rename = "buildID")]
    build: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct BuildStatus {
    status: String,
    log_entries: Vec<LogEntry>,
    reason: Option<LogEntry>,
}

#[derive(Deserialize)]
struct LogEntry {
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

    /// Whether a sandbox can be started from the template.
    pub(super) async fn is_ready(&self, name: &str) -> Result<bool> {
        if self.ready.lock().contains(name) {
            return Ok(true);
        }
        if self.is_building(name) {
            return Ok(false);
        }
        let tagged = if name.contains(':') { name.to_owned() } else { format!("{name}:default") };
        Ok(self.api.template_id(&tagged).await?.is_some())
    }

    pub(super) fn is_building(&self, name: &str) -> bool {
        self.running.lock().contains_key(name)
    }

    pub(super) fn mark_ready(&self, name: &str) {
        self.ready.lock().insert(name.to_owned());
    }

    /// Starts a build, or waits for the build that is already running. The build continues if this
    /// call is cancelled.
    pub(super) async fn build(
        self: &Arc<Self>,
        spec: &BuildSpec,
        progress: &Progress,
    ) -> Result<()> {
        let begin = || {
            let (state, watching) =
                watch::channel(BuildState::Building("waiting for its turn".into()));
            let (templates, spec) = (self.clone(), spec.clone());
            tokio::spawn(async move {
                let outcome = templates.run(&spec, &state).await;
                templates.running.lock().remove(&spec.name);
                state.send_replace(BuildState::ActionOutcome(outcome));
            });
            watching
        };
        let mut state = self.running.lock().entry(spec.name.clone()).or_insert_with(begin).clone();
        loop {
            match state.borrow_and_update().clone() {
                BuildState::ActionOutcome(outcome) => return outcome,
                BuildState::Building(line) => {
                    progress.send_replace(format!("building an E2B template: {line}"))
                }
            };
            state.changed().await.map_err(BackendError::retryable)?;
        }
    }

    async fn run(&self, spec: &BuildSpec, state: &watch::Sender<BuildState>) -> Result<()> {
        let _slot = self.slots.acquire().await;
        let BuildSpec { name, image, cpus, memory_mb } = spec;
        let step = image::save_settings_command(image, &self.registries).await?;
        let login = registry::credentials_for(image).await?;
        let add = json!({"name": name, "cpuCount": cpus, "memoryMB": memory_mb});
        let mut build = json!({
            "fromImage": image.reference,
            "force": image.pull == PullPolicy::Always,
            "steps": [{"type": "RUN", "args": [step, "root"], "force": false}],
        });
        if let Some(login) = login {
            build["fromImageRegistry"] =
                json!({"type": "registry", "username": login.username, "password": login.password});
        }
        let built = self.build_or_follow(spec, &add, &build, state);
        let late = |_| Err(BackendError::permanent("it did not finish"));
        let Err(error) = tokio::time::timeout(BUILD_TIMEOUT, built).await.unwrap_or_else(late)
        else {
            self.mark_ready(name);
            return Ok(());
        };
        Err(BackendError {
            message: format!("E2B could not build `{}`: {error}", image.reference),
            ..error
        })
    }

    /// Waits until a build of the template is ready, whichever gateway started it. `add` and `build`
    /// are the bodies that register and start a build.
    async fn build_or_follow(
        &self,
        spec: &BuildSpec,
        add: &Value,
        build: &Value,
        state: &watch::Sender<BuildState>,
    ) -> Result<()> {
        let mut newest = self.api.newest_build(&spec.name).await?;
        // With `pull: always`, a build that finished earlier may be of an older image.
        let outdated = newest
            .take_if(|found| found.status == "ready" && spec.image.pull == PullPolicy::Always);
        let mut unusable = Vec::from_iter(outdated.map(|found| found.id));
        let mut attempts = 0;
        loop {
            let mut watched = None;
            let attempt = async {
                let under_way = newest.filter(|found| found.status != "error");
                let is_ours = under_way.is_none();
                let ids = match under_way {
                    Some(found) => {
                        watched.insert(BuildIds { template: found.template, build: found.id })
                    }
                    None => {
                        let request = self.api.request(Method::POST, &["v3", "templates"]);
                        let ids: &mut BuildIds =
                            watched.insert(http::json(send(request.json(add)).await?).await?);
                        let path = ["v2", "templates", &ids.template, "builds", &ids.build];
                        send(self.api.request(Method::POST, &path).json(build)).await?;
                        ids
                    }
                };
                self.poll_build(ids, state, is_ours).await
            };
            let (error, was_displaced) = match attempt.await {
                Ok(BuildEnd::Ready) => return Ok(()),
                Ok(BuildEnd::NeverStarted) => {
                    (BackendError::retryable("the build was registered but never started"), true)
                }
                Err(error) => {
                    let was_displaced = DISPLACED.iter().any(|text| error.message.contains(text));
                    (error, was_displaced)
                }
            };
            attempts += 1;
            // Gateways that cancelled each other's builds must not try again at the same moment.
            tokio::time::sleep(
                POLL_INTERVAL.mul_f64(rand::random::<f64>() * f64::from(attempts) * 2.0),
            )
            .await;
            unusable.extend(watched.map(|ids| ids.build));
            let Ok(found) = self.api.newest_build(&spec.name).await else { return Err(error) };
            // A build that is running is worth following even if the request to start it got no answer.
            newest = found.filter(|found| {
                found.status == "building"
                    || (found.status != "error" && !unusable.contains(&found.id))
            });
            if attempts == BUILD_ATTEMPTS || (newest.is_none() && !was_displaced) {
                return Err(error);
            }
        }
    }

    async fn poll_build(
        &self,
        ids: &BuildIds,
        state: &watch::Sender<BuildState>,
        is_ours: bool,
    ) -> Result<BuildEnd> {
        let path = ["templates", &ids.template, "builds", &ids.build, "status"];
        let (mut lines_read, began) = (0, Instant::now());
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let poll = self
                .api
                .request(Method::GET, &path)
                .query(&[("logsOffset", lines_read), ("limit", 100)]);
            let mut status: BuildStatus = match async { http::json(send(poll).await?).await }.await
            {
                Ok(status) => status,
                Err(error) if error.kind == ErrorKind::Permanent => return Err(error),
                // The build continues even while its status cannot be read.
                Err(_) => continue,
            };
            lines_read += status.log_entries.len();
            if let Some(line) = status.log_entries.pop() {
                state.send_replace(BuildState::Building(line.message));
            }
            match status.status.as_str() {
                "ready" => return Ok(BuildEnd::Ready),
                "waiting" if !is_ours && began.elapsed() > WAITING_TIMEOUT => {
                    return Ok(BuildEnd::NeverStarted);
                }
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
    use sandgate_model::{CredentialSource, Credentials, OperatorLogin};

    use super::*;

    #[test]
    fn only_the_keys_with_an_operators_login_share_its_templates() {
        let name = |password: Option<&str>, owner| {
            let credentials = password.map(|password| {
                let fixed = Credentials { username: "u".into(), password: password.into() };
                RegistryLogin::Operator(Arc::new(OperatorLogin {
                    registry: "a.test".into(),
                    source: CredentialSource::Fixed(fixed),
                    keys: Vec::new(),
                    token_hosts: Vec::new(),
                }))
            });
            let image = Image { reference: "a.test/b".into(), credentials, ..Image::default() };
            Template::of(&image, owner, &Resources::default()).unwrap().name().to_owned()
        };
        assert_eq!(name(Some("old"), None), name(Some("new"), Some("listed")));
        assert_ne!(name(Some("old"), None), name(None, Some("other")));
    }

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
