//! Sandboxes as pods, made directly or through agent-sandbox's `Sandbox` resource.
//!
//! Everything goes through the API server, the link to the agent included, so neither the gateway
//! nor the pods need a route to the other. Names are derived from ids and nothing is kept in memory
//! but a watch's copy, so any replica can serve any sandbox.

mod agent;
mod client;
mod config;
mod exec;
mod identity;
mod observer;
mod pod;
mod prepare;
mod registry;
mod rights;
mod sandbox;
mod seen;
mod start;
mod stop;
mod template;

use std::time::Duration;

use async_trait::async_trait;
pub use config::KubernetesConfig;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, api::ListParams};
use sandgate_model::{Image, Keeps, Resources, SandboxId};
use serde::de::DeserializeOwned;

use self::{
    config::Resource, identity::Identity, observer::Observer, registry::Logins, sandbox::Sandbox,
    seen::Seen,
};
use crate::{
    Backend, BackendError, Capabilities, Connection, Context, Created, ErrorKind, Health, Launch,
    Machine, Progress, Source,
};

type Result<T, E = BackendError> = std::result::Result<T, E>;

pub struct KubernetesBackend {
    config: KubernetesConfig,
    identity: Identity,
    pods: Api<Pod>,
    sandboxes: Api<Sandbox>,
    logins: Logins,
    observer: Observer,
}

impl KubernetesBackend {
    /// Fails on a cluster that refuses the gateway, but not on one that is only away: the other
    /// backends can serve meanwhile.
    pub async fn new(config: KubernetesConfig, context: Context) -> Result<Self> {
        config.check()?;
        let client = client::connect(&config).await?;
        let identity = Identity::new(&context);
        let backend = Self {
            pods: Api::default_namespaced(client.clone()),
            sandboxes: Api::default_namespaced(client.clone()),
            logins: Logins::new(&client),
            observer: Observer::start(&client, &identity, config.resource),
            identity,
            config,
        };
        match backend.check_access().await {
            Err(error) if error.kind == ErrorKind::Permanent => return Err(error),
            Err(error) => tracing::warn!(backend = context.name, %error, "the cluster is away"),
            Ok(()) => {}
        }
        Ok(backend)
    }

    async fn check_access(&self) -> Result<()> {
        let one = ListParams::default().limit(1);
        self.pods.list(&one).await.map_err(client::refusal)?;
        if self.config.resource == Resource::Pod {
            return Ok(());
        }
        match self.sandboxes.list(&one).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Err(BackendError::permanent(
                "`resource = \"sandbox\"` needs agent-sandbox, but the cluster has no \
                 agents.x-k8s.io/v1beta1",
            )),
            outcome => outcome.map(drop).map_err(client::refusal),
        }
    }

    /// Good news comes from the watch. Anything else is asked of the API server.
    async fn look(&self, id: &SandboxId) -> Result<Seen> {
        match self.observer.recall(id) {
            Some(seen) if seen.health() == Health::Running => Ok(seen),
            _ => self.observer.read(id).await,
        }
    }

    fn require_volume(&self) -> Result<()> {
        match self.config.resource {
            Resource::Sandbox => Ok(()),
            Resource::Pod => {
                Err(BackendError::unsupported("pause without `resource = \"sandbox\"`"))
            }
        }
    }
}

#[async_trait]
impl Backend for KubernetesBackend {
    fn capabilities(&self) -> Capabilities {
        let keeps = (self.config.resource == Resource::Sandbox).then_some(Keeps::Workspace);
        Capabilities { pause: keeps, halt: keeps, ..Default::default() }
    }

    fn allocate(&self, launch: &Launch) -> Result<Resources> {
        image_of(launch)?;
        self.config.allocate(&launch.spec)
    }

    fn interchangeable(&self, first: &Launch, second: &Launch) -> bool {
        let (Ok(one), Ok(other)) = (image_of(first), image_of(second)) else { return false };
        let pair = [(one, first), (other, second)];
        let pair = pair.map(|(image, launch)| (image.reference.as_str(), launch.owner.as_deref()));
        template::same_profiles(&self.config, pair)
    }

    async fn create(&self, launch: &Launch, progress: &Progress) -> Result<Created> {
        self.start(launch, image_of(launch)?, progress).await
    }

    async fn connect(&self, machine: &Machine) -> Result<Connection> {
        let seen = self.look(&machine.sandbox).await?;
        let Some(pod) = seen.pod.as_ref().filter(|_| seen.health() == Health::Running) else {
            return Err(BackendError::permanent("the sandbox's pod is not running"));
        };
        // Never permanent, since an API server that has just restarted refuses everyone for a moment.
        exec::open(&self.pods, &pod.name_any(), &agent::CONNECT)
            .await
            .map_err(|error| BackendError::retryable(client::describe(&error)))
    }

    async fn inspect(&self, machine: &Machine) -> Result<Health> {
        Ok(self.look(&machine.sandbox).await?.health())
    }

    async fn list(&self) -> Result<Vec<Machine>> {
        let ids = self.observer.list().await?;
        Ok(ids.into_iter().map(|sandbox| Machine { sandbox, handle: None }).collect())
    }

    async fn destroy(&self, machine: &Machine) -> Result<()> {
        // The secret goes first, because only the pod or Sandbox is listed for another try.
        self.logins.forget(&self.identity.name(&machine.sandbox)).await?;
        self.remove(&machine.sandbox).await
    }

    async fn check(&self) -> Result<()> {
        rights::check(self.pods.clone().into_client(), self.config.resource).await
    }

    async fn prepare(&self, image: &Image, _: &Resources, progress: &Progress) -> Result<()> {
        self.pull_everywhere(image, progress).await
    }

    async fn pause(&self, machine: &Machine) -> Result<()> {
        self.require_volume()?;
        self.suspend(&machine.sandbox).await
    }

    async fn halt(&self, machine: &Machine) -> Result<()> {
        self.pause(machine).await
    }

    async fn resume(
        &self,
        machine: &Machine,
        lifetime_left: Duration,
        progress: &Progress,
    ) -> Result<()> {
        self.require_volume()?;
        self.wake(&machine.sandbox, lifetime_left, progress).await
    }
}

fn image_of(launch: &Launch) -> Result<&Image> {
    match &launch.source {
        Source::Image(image) if image.is_host() => Err(BackendError::host_is_local()),
        Source::Image(image) => Ok(image),
        Source::Snapshot(_) => Err(BackendError::unsupported("start from a snapshot")),
    }
}

/// An object written out as in a manifest, which reads far better than nested `Option`s.
fn manifest<T: DeserializeOwned>(written: serde_json::Value) -> T {
    serde_json::from_value(written).expect("the manifest has the shape of its type")
}
