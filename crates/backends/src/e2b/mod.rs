//! Sandboxes on E2B.
//!
//! envd, E2B's own daemon, only gets our agent in. All else goes over one WebSocket to the agent, so a
//! command costs one round trip and does not count against E2B's limit on requests.

mod access;
mod agent;
mod api;
mod config;
mod create;
mod http;
mod image;
mod labels;
mod templates;

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
pub use config::E2bConfig;
use jiff::Timestamp;
use parking_lot::Mutex;
use sandgate_model::{EndReason, Image, Keeps, Resources, SandboxId, SnapshotId};
use tokio_util::task::AbortOnDropHandle;

use self::{
    access::Access,
    agent::Proxy,
    api::{Api, Remote},
    create::Creator,
    http::Endpoint,
    labels::Labels,
    templates::{Template, Templates, snapshot_name},
};
use crate::{
    Backend, BackendError, Capabilities, Connection, Context, Created, Health, Launch, Machine,
    Progress, Source, error::Result,
};

/// How long after its last known timeout a sandbox's tokens stay in memory.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

pub struct E2bBackend {
    config: E2bConfig,
    labels: Labels,
    api: Arc<Api>,
    proxy: Proxy,
    templates: Arc<Templates>,
    creator: Creator,
    known: Mutex<HashMap<SandboxId, Arc<Known>>>,
}

/// A sandbox that this gateway has made or linked to.
struct Known {
    access: Access,
    /// When E2B last said that it would end it.
    ends_at: Mutex<Timestamp>,
}

impl E2bBackend {
    pub fn new(config: E2bConfig, context: &Context) -> Result<Self> {
        let [api, proxy] = Endpoint::pair(config.urls()?)?;
        let api = Arc::new(Api::new(api, config.api_key()?, config.creates_per_second));
        let (labels, templates) = (Labels::new(context), Templates::new(api.clone(), &config));
        let creator = Creator {
            api: api.clone(),
            templates: templates.clone(),
            labels: labels.clone(),
            timeout: config.timeout(),
        };
        Ok(Self {
            config,
            labels,
            api,
            proxy: Proxy(proxy),
            templates,
            creator,
            known: Mutex::default(),
        })
    }

    fn template_for(&self, launch: &Launch) -> Result<Template> {
        match &launch.source {
            Source::Snapshot(name) => Ok(Template::Existing(name.clone())),
            Source::Image(image) => {
                let size = self.config.size_for(&launch.spec.resources)?;
                Template::of(image, launch.owner.as_deref(), &size)
            }
        }
    }

    fn recall(&self, sandbox: &SandboxId) -> Option<Arc<Known>> {
        self.known.lock().get(sandbox).cloned()
    }

    fn remember(&self, sandbox: &SandboxId, access: Access) -> Arc<Known> {
        let ends_at = Timestamp::now() + Duration::from_secs(self.config.timeout());
        let known = Arc::new(Known { access, ends_at: ends_at.into() });
        self.known.lock().insert(sandbox.clone(), known.clone());
        known
    }

    async fn labelled(&self, sandbox: &SandboxId) -> Result<Vec<Remote>> {
        self.api.list(&self.labels.of_sandbox(sandbox)).await
    }

    /// Keeps E2B's timeout ahead for as long as the task is kept.
    fn renew(&self, known: Arc<Known>) -> AbortOnDropHandle<()> {
        let (api, timeout) = (self.api.clone(), self.config.timeout());
        AbortOnDropHandle::new(tokio::spawn(async move {
            let id = &known.access.id;
            loop {
                // Read back, since E2B may have granted less.
                let renewed =
                    async { api.set_timeout(id, timeout).await.map(|()| api.get(id))?.await };
                let share = match renewed.await {
                    Ok(Some(Remote { end_at: Some(end), .. })) => {
                        *known.ends_at.lock() = end;
                        4
                    }
                    _ => 100,
                };
                tokio::time::sleep(Duration::from_secs(timeout) / share).await;
            }
        }))
    }
}

#[async_trait]
impl Backend for E2bBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            pause: Some(Keeps::Processes),
            snapshot: Some(Keeps::Processes),
            ..Capabilities::default()
        }
    }

    fn allocate(&self, launch: &Launch) -> Result<Resources> {
        self.template_for(launch)?;
        self.config.size_for(&launch.spec.resources)
    }

    async fn must_build(&self, launch: &Launch) -> bool {
        match self.template_for(launch) {
            Ok(Template::Built(recipe)) => {
                !self.templates.exists(&recipe.name).await.unwrap_or(true)
            }
            _ => false,
        }
    }

    async fn create(&self, launch: &Launch, progress: &Progress) -> Result<Created> {
        let template = self.template_for(launch)?;
        let known = match self.recall(&launch.sandbox) {
            Some(made_before) => made_before,
            None => self.remember(
                &launch.sandbox,
                Access::new(&self.creator.make(launch, &template, progress).await?)?,
            ),
        };
        progress.send_replace("starting the agent on E2B".into());
        let size = async {
            match template {
                Template::Existing(_) => self.creator.size_of(&known.access).await,
                Template::Built(_) => Ok(None),
            }
        };
        let (resources, ()) = tokio::try_join!(size, self.proxy.launch(&known.access))?;
        let longest = self.config.max_run_s.0;
        let cut_short = (launch.spec.max_lifetime > longest)
            .then(|| format!("the E2B plan ends it after {} s without a pause", longest.as_secs()));
        Ok(Created {
            handle: Some(known.access.handle()),
            resources,
            limitations: Vec::from_iter(cut_short),
        })
    }

    async fn connect(&self, machine: &Machine) -> Result<Connection> {
        let known = match self.recall(&machine.sandbox) {
            Some(known) => known,
            None => {
                let remote = self.api.get(id_of(machine)?).await?.ok_or_else(gone)?;
                self.remember(
                    &machine.sandbox,
                    Access::recover(&remote, machine.handle.as_deref().unwrap_or_default())?,
                )
            }
        };
        let socket = self.proxy.dial(&known.access).await?;
        Ok(Box::new(sandgate_link::websocket::bytes(socket, self.renew(known))))
    }

    async fn inspect(&self, machine: &Machine) -> Result<Health> {
        let remote = match &machine.handle {
            Some(handle) => self.api.get(access::id_in(handle)).await?,
            None => self.labelled(&machine.sandbox).await?.pop(),
        };
        let ends_at = self.recall(&machine.sandbox).map(|known| *known.ends_at.lock());
        Ok(
            match (remote, ends_at.filter(|end| *end <= Timestamp::now() + Duration::from_secs(1)))
            {
                (Some(remote), _) if remote.is_paused() => Health::Paused,
                (Some(_), _) => Health::Running,
                (None, None) => Health::Gone,
                (None, at) => {
                    let detail = "E2B's own timeout ended it: the plan allows no longer run, or no gateway renewed it".into();
                    Health::Ended { reason: EndReason::BackendLost, detail, at }
                }
            },
        )
    }

    async fn list(&self) -> Result<Vec<Machine>> {
        self.known
            .lock()
            .retain(|_, known| *known.ends_at.lock() + REMEMBERED_FOR > Timestamp::now());
        let machine = |remote: Remote| {
            let sandbox = labels::sandbox_id(&remote)?;
            Some(Machine { sandbox, handle: Some(remote.id) })
        };
        Ok(self
            .api
            .list(&self.labels.of_backend())
            .await?
            .into_iter()
            .filter_map(machine)
            .collect())
    }

    async fn destroy(&self, machine: &Machine) -> Result<()> {
        let ids = match (&machine.handle, self.recall(&machine.sandbox)) {
            (Some(handle), _) => vec![access::id_in(handle).to_owned()],
            (None, Some(known)) => vec![known.access.id.clone()],
            // The list may lag. What it misses is left to the sweep, and to E2B's timeout.
            (None, None) => {
                self.labelled(&machine.sandbox).await?.into_iter().map(|remote| remote.id).collect()
            }
        };
        for id in ids {
            self.api.kill(&id).await?;
        }
        self.known.lock().remove(&machine.sandbox);
        Ok(())
    }

    async fn prepare(&self, image: &Image, size: &Resources, progress: &Progress) -> Result<()> {
        let template = Template::of(image, None, &self.config.size_for(size)?)?;
        match (self.templates.exists(template.name()).await?, &template) {
            (true, _) => Ok(()),
            (false, Template::Built(recipe)) => self.templates.build(recipe, progress).await,
            (false, Template::Existing(name)) => {
                Err(BackendError::permanent(format_args!("E2B has no template `{name}`")))
            }
        }
    }

    async fn pause(&self, machine: &Machine) -> Result<()> {
        self.api.pause(id_of(machine)?).await
    }

    async fn resume(&self, machine: &Machine, _: Duration, _: &Progress) -> Result<()> {
        let remote =
            self.api.connect(id_of(machine)?, self.config.timeout()).await?.ok_or_else(gone)?;
        self.remember(
            &machine.sandbox,
            Access::recover(&remote, machine.handle.as_deref().unwrap_or_default())?,
        );
        Ok(())
    }

    async fn snapshot(&self, machine: &Machine, id: &SnapshotId) -> Result<String> {
        self.api.snapshot(id_of(machine)?, &snapshot_name(id), id.as_str()).await
    }

    async fn delete_snapshot(&self, handle: &str) -> Result<()> {
        // E2B's own ids end in `:tag`, so they never parse as a `SnapshotId`.
        match handle.parse() {
            Ok(id) => self.api.delete_template(&snapshot_name(&id)).await,
            Err(_) => self.api.delete_template(handle).await,
        }
    }
}

fn id_of(machine: &Machine) -> Result<&str> {
    machine.handle.as_deref().map(access::id_in).ok_or_else(gone)
}

fn gone() -> BackendError {
    BackendError::permanent("E2B no longer has the sandbox")
}
