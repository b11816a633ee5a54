//! Sandboxes on E2B.
//!
//! E2B's own daemon, envd, is used only to upload and start the sandbox agent. Everything else goes
//! over one WebSocket to the sandbox agent, so a command costs one round trip and does not count
//! against E2B's rate limit.

mod agent;
mod api;
mod config;
mod create;
mod http;
mod image;
mod labels;
mod saved_state;
mod templates;
mod tokens;

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
pub use config::E2bConfig;
use jiff::Timestamp;
use parking_lot::Mutex;
use sandgate_model::{EndReason, Image, Keeps, Resources, SandboxId};
use tokio_util::task::AbortOnDropHandle;

use self::{
    agent::Proxy,
    api::{Api, SandboxInfo},
    create::Creator,
    http::Endpoint,
    labels::Labels,
    templates::{TEMPLATE_PREFIX, Template, Templates, snapshot_name},
    tokens::SandboxTokens,
};
use crate::{
    Backend, BackendError, Capabilities, Connection, Context, Created, Described, Health, Launch,
    Machine, NewSnapshot, Progress, Saved, Source, error::Result, registry,
};

/// How long after its last known timeout a sandbox's tokens stay in memory.
const TOKEN_RETENTION: Duration = Duration::from_secs(600);

pub struct E2bBackend {
    config: E2bConfig,
    labels: Labels,
    api: Arc<Api>,
    proxy: Proxy,
    templates: Arc<Templates>,
    creator: Creator,
    tracked: Mutex<HashMap<SandboxId, Arc<TrackedSandbox>>>,
}

/// A sandbox that this gateway has created or connected to.
struct TrackedSandbox {
    tokens: SandboxTokens,
    /// The end time that E2B last reported for the sandbox.
    ends_at: Mutex<Timestamp>,
}

impl E2bBackend {
    pub fn new(config: E2bConfig, context: &Context) -> Result<Self> {
        config.check_architecture()?;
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
            tracked: Mutex::default(),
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

    fn find_tracked(&self, sandbox: &SandboxId) -> Option<Arc<TrackedSandbox>> {
        self.tracked.lock().get(sandbox).cloned()
    }

    fn track(&self, sandbox: &SandboxId, tokens: SandboxTokens) -> Arc<TrackedSandbox> {
        let ends_at = Timestamp::now() + Duration::from_secs(self.config.timeout());
        let tracked = Arc::new(TrackedSandbox { tokens, ends_at: ends_at.into() });
        self.tracked.lock().insert(sandbox.clone(), tracked.clone());
        tracked
    }

    async fn find_by_label(&self, sandbox: &SandboxId) -> Result<Vec<SandboxInfo>> {
        self.api.list(&self.labels.of_sandbox(sandbox)).await
    }

    /// Describes a sandbox that is running or really paused. Returns `None` if it has ended.
    async fn find_live(&self, machine: &Machine) -> Result<Option<SandboxInfo>> {
        let found = match &machine.handle {
            Some(handle) => self.api.get(tokens::id_from_handle(handle)).await?,
            None => self.find_by_label(&machine.sandbox).await?.pop(),
        };
        let Some(info) = found else { return Ok(None) };
        let has_ended = saved_state::is_stale(&self.api, &info, machine.stale_until).await?;
        Ok((!has_ended).then_some(info))
    }

    /// Keeps extending the sandbox's timeout on E2B until the returned handle is dropped.
    fn renew(&self, tracked: Arc<TrackedSandbox>) -> AbortOnDropHandle<()> {
        let (api, timeout) = (self.api.clone(), self.config.timeout());
        AbortOnDropHandle::new(tokio::spawn(async move {
            let id = &tracked.tokens.id;
            loop {
                // Read the end time back, because E2B may have granted less time than was
                // requested.
                let renewed =
                    async { api.set_timeout(id, timeout).await.map(|()| api.get(id))?.await };
                // Renew after a quarter of the timeout, or much sooner if this attempt failed.
                let divisor = match renewed.await {
                    Ok(Some(SandboxInfo { end_at: Some(end), .. })) => {
                        *tracked.ends_at.lock() = end;
                        4
                    }
                    _ => 100,
                };
                tokio::time::sleep(Duration::from_secs(timeout) / divisor).await;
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
            Ok(Template::Built(spec)) => !self.templates.is_ready(&spec.name).await.unwrap_or(true),
            _ => false,
        }
    }

    async fn create(&self, launch: &Launch, progress: &Progress) -> Result<Created> {
        let template = self.template_for(launch)?;
        let tracked = match self.find_tracked(&launch.sandbox) {
            Some(existing) => existing,
            None => self.track(
                &launch.sandbox,
                SandboxTokens::new(&self.creator.create(launch, &template, progress).await?)?,
            ),
        };
        progress.send_replace("starting the agent on E2B".into());
        let size = async {
            match template {
                Template::Existing(_) => self.creator.size_of(&tracked.tokens).await,
                Template::Built(_) => Ok(None),
            }
        };
        let (resources, ()) = tokio::try_join!(size, self.proxy.launch(&tracked.tokens))?;
        let longest = self.config.max_run_s.0;
        let limitation = (launch.spec.max_lifetime > longest)
            .then(|| format!("the E2B plan ends it after {} s without a pause", longest.as_secs()));
        Ok(Created {
            handle: Some(tracked.tokens.handle()),
            resources,
            limitations: Vec::from_iter(limitation),
        })
    }

    async fn connect(&self, machine: &Machine) -> Result<Connection> {
        let tracked = match self.find_tracked(&machine.sandbox) {
            Some(tracked) => tracked,
            None => {
                let info = self.api.get(e2b_id(machine)?).await?.ok_or_else(gone)?;
                self.track(
                    &machine.sandbox,
                    SandboxTokens::recover(&info, machine.handle.as_deref().unwrap_or_default())?,
                )
            }
        };
        let socket = self.proxy.dial(&tracked.tokens).await?;
        Ok(Box::new(sandgate_link::websocket::bytes(socket, self.renew(tracked))))
    }

    async fn inspect(&self, machine: &Machine) -> Result<Health> {
        let info = self.find_live(machine).await?;
        let ends_at = self.find_tracked(&machine.sandbox).map(|tracked| *tracked.ends_at.lock());
        Ok(match (info, ends_at.filter(|end| *end <= Timestamp::now() + Duration::from_secs(1))) {
            (Some(info), _) if info.is_paused() => Health::Paused,
            (Some(_), _) => Health::Running,
            (None, None) => Health::Gone,
            (None, at) => {
                let detail = "E2B's own timeout ended it: the plan allows no longer run, or no gateway renewed it".into();
                Health::Ended { reason: EndReason::BackendLost, detail, at }
            }
        })
    }

    async fn list(&self) -> Result<Vec<Machine>> {
        self.tracked
            .lock()
            .retain(|_, tracked| *tracked.ends_at.lock() + TOKEN_RETENTION > Timestamp::now());
        let machine = |info: SandboxInfo| {
            let sandbox = labels::sandbox_id(&info)?;
            Some(Machine { sandbox, handle: Some(info.id), stale_until: None })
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
        let ids = match (&machine.handle, self.find_tracked(&machine.sandbox)) {
            (Some(handle), _) => vec![tokens::id_from_handle(handle).to_owned()],
            (None, Some(tracked)) => vec![tracked.tokens.id.clone()],
            // The list may be out of date. A sandbox that it misses is removed later, by the
            // gateway's sweep for orphaned machines or by E2B's timeout.
            (None, None) => self
                .find_by_label(&machine.sandbox)
                .await?
                .into_iter()
                .map(|info| info.id)
                .collect(),
        };
        for id in ids {
            self.api.kill(&id).await?;
        }
        self.tracked.lock().remove(&machine.sandbox);
        Ok(())
    }

    async fn prepare(&self, image: &Image, size: &Resources, progress: &Progress) -> Result<()> {
        let template = Template::of(image, None, &self.config.size_for(size)?)?;
        match (self.templates.is_ready(template.name()).await?, &template) {
            (true, _) => Ok(()),
            (false, Template::Built(spec)) => self.templates.build(spec, progress).await,
            (false, Template::Existing(name)) => {
                Err(BackendError::permanent(format_args!("E2B has no template `{name}`")))
            }
        }
    }

    async fn pause(&self, machine: &Machine) -> Result<()> {
        let Err(error) = self.api.pause(e2b_id(machine)?).await else { return Ok(()) };
        match self.find_live(machine).await? {
            // The sandbox was already paused, or the request succeeded and its response was lost.
            Some(info) if info.is_paused() => Ok(()),
            Some(_) => Err(error),
            None => Err(gone()),
        }
    }

    async fn resume(&self, machine: &Machine, _: Duration, _: &Progress) -> Result<()> {
        // The end time of the run before the pause says nothing about the sandbox any more.
        self.tracked.lock().remove(&machine.sandbox);
        self.find_live(machine).await?.ok_or_else(gone)?;
        let info =
            self.api.connect(e2b_id(machine)?, self.config.timeout()).await?.ok_or_else(gone)?;
        self.track(
            &machine.sandbox,
            SandboxTokens::recover(&info, machine.handle.as_deref().unwrap_or_default())?,
        );
        Ok(())
    }

    async fn stale_until(&self, machine: &Machine) -> Result<Option<Timestamp>> {
        match self.api.get(e2b_id(machine)?).await? {
            Some(info) => saved_state::stale_until(&self.api, &info).await,
            None => Ok(None),
        }
    }

    async fn snapshot(
        &self,
        machine: &Machine,
        NewSnapshot { id, .. }: &NewSnapshot,
    ) -> Result<Saved> {
        let taken = self.api.snapshot(e2b_id(machine)?, &snapshot_name(id), id.as_str()).await?;
        match taken {
            Some(handle) => Ok(Saved { handle, ..Saved::default() }),
            // E2B answers that a paused sandbox does not exist.
            None if self.find_live(machine).await?.is_some() => Err(BackendError::permanent(
                "E2B cannot snapshot or fork a paused sandbox: resume it first",
            )),
            None => Err(gone()),
        }
    }

    async fn describe(&self, source: &Source, _: Option<&str>, _: &Progress) -> Result<Described> {
        match source {
            Source::Image(image) if !image.reference.starts_with(TEMPLATE_PREFIX) => {
                image::parse(image)?;
                registry::describe(image, &self.config.registries()).await
            }
            _ => Err(BackendError::permanent(
                "E2B's own templates and snapshots have no configuration",
            )),
        }
    }

    async fn delete_snapshot(&self, handle: &str) -> Result<()> {
        // E2B's own ids end in `:tag`, so they never parse as a `SnapshotId`.
        match handle.parse() {
            Ok(id) => self.api.delete_template(&snapshot_name(&id)).await,
            Err(_) => self.api.delete_template(handle).await,
        }
    }
}

fn e2b_id(machine: &Machine) -> Result<&str> {
    machine.handle.as_deref().map(tokens::id_from_handle).ok_or_else(gone)
}

fn gone() -> BackendError {
    BackendError::permanent("E2B no longer has the sandbox")
}
