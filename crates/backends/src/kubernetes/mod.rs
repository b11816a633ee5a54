//! Sandboxes as pods, made directly or through agent-sandbox's `Sandbox` resource.
//!
//! All traffic goes through the API server, including the link to the sandbox agent, so the gateway
//! and the pods need no route to each other. Object names are derived from sandbox ids, and the
//! only state in memory is a watch cache, so any replica can serve any sandbox.

mod agent;
mod architecture;
mod bootstrap;
mod client;
mod config;
mod error;
mod exec;
mod identity;
mod manifest;
mod names;
mod network;
mod objects;
mod observation;
mod observer;
mod permissions;
mod pod;
mod prepare;
mod registry;
mod sandbox;
mod snapshots;
mod start;
mod template;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
pub use config::KubernetesConfig;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use sandgate_link::Link;
use sandgate_model::{Image, ImageConfig, Keeps, Resources};

use self::{
    bootstrap::Bootstrapper, config::Resource, identity::Identity, network::NetworkGuard,
    objects::Objects, observer::Observer, prepare::Prepuller, registry::RegistryLogins,
    snapshots::Snapshots, start::Starter,
};
use crate::{
    Backend, BackendError, Capabilities, Connection, Context, Created, Described, ErrorKind,
    Health, Launch, Machine, NewSnapshot, Progress, Saved, Source, error::Result,
};

pub struct KubernetesBackend {
    config: Arc<KubernetesConfig>,
    identity: Identity,
    pods: Api<Pod>,
    logins: RegistryLogins,
    observer: Arc<Observer>,
    objects: Arc<Objects>,
    bootstrapper: Arc<Bootstrapper>,
    starter: Starter,
    prepuller: Prepuller,
    network: NetworkGuard,
    snapshots: Snapshots,
}

impl KubernetesBackend {
    /// Fails if the cluster refuses the gateway. An unreachable cluster only causes a warning, so that the
    /// other backends can serve in the meantime.
    pub async fn new(config: KubernetesConfig, context: Context) -> Result<Self> {
        config.check()?;
        let client = client::connect(&config).await?;
        let config = Arc::new(config);
        let identity = Identity::new(&context);
        let pods = Api::<Pod>::default_namespaced(client.clone());
        let logins = RegistryLogins::new(&client);
        let observer = Arc::new(Observer::start(&client, &identity, config.resource));
        let objects =
            Arc::new(Objects::new(&client, config.resource, identity.clone(), observer.clone()));
        let bootstrapper = Arc::new(Bootstrapper {
            pods: pods.clone(),
            objects: objects.clone(),
            observer: observer.clone(),
            autoscaled: config.autoscaled,
        });
        let starter = Starter {
            config: config.clone(),
            identity: identity.clone(),
            logins: logins.clone(),
            objects: objects.clone(),
            bootstrapper: bootstrapper.clone(),
        };
        let prepuller = Prepuller {
            config: config.clone(),
            identity: identity.clone(),
            logins: logins.clone(),
            pods: pods.clone(),
        };
        match objects.check_access().await {
            Err(error) if error.kind == ErrorKind::Permanent => return Err(error),
            Err(error) => tracing::warn!(backend = context.name, %error, "the cluster is away"),
            Ok(()) => architecture::check(&client, &config).await?,
        }
        Ok(Self {
            snapshots: Snapshots::new(&config, &context),
            network: NetworkGuard::new(&client, config.clone(), context),
            config,
            identity,
            pods,
            logins,
            observer,
            objects,
            bootstrapper,
            starter,
            prepuller,
        })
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
        let can_save = self.snapshots.has_storage;
        Capabilities {
            pause: keeps,
            halt: keeps,
            snapshot: can_save.then_some(Keeps::Files),
            commit: can_save,
            build: can_save,
            saves_to_storage: true,
            ..Default::default()
        }
    }

    fn allocate(&self, launch: &Launch) -> Result<Resources> {
        image_of(&launch.source)?;
        self.config.allocate(&launch.spec)
    }

    fn refusal(&self, launch: &Launch) -> Option<String> {
        self.network.refusal(launch.spec.network)
    }

    fn current_limitations(&self) -> Vec<String> {
        Vec::from_iter(self.network.limitation())
    }

    fn start_monitoring(&self) {
        self.network.start();
    }

    fn interchangeable(&self, first: &Launch, second: &Launch) -> bool {
        let (Ok(one), Ok(other)) = (image_of(&first.source), image_of(&second.source)) else {
            return false;
        };
        let pair = [(one, first), (other, second)];
        let pair = pair.map(|(image, launch)| (image.reference.as_str(), launch.owner.as_deref()));
        self.config.same_profiles(pair)
    }

    async fn create(&self, launch: &Launch, progress: &Progress) -> Result<Created> {
        self.network.admit(launch.spec.network, progress).await?;
        self.starter.start(launch, image_of(&launch.source)?, progress).await
    }

    async fn connect(&self, machine: &Machine) -> Result<Connection> {
        let observation = self.observer.observe(&machine.sandbox).await?;
        let Some(pod) =
            observation.pod.as_ref().filter(|_| observation.health() == Health::Running)
        else {
            return Err(BackendError::permanent("the sandbox's pod is not running"));
        };
        // The error is always retryable, because an API server that has just restarted briefly
        // refuses every request.
        agent::connect(&self.pods, pod)
            .await
            .map_err(|error| BackendError::retryable(client::describe(&error)))
    }

    async fn inspect(&self, machine: &Machine) -> Result<Health> {
        Ok(self.observer.observe(&machine.sandbox).await?.health())
    }

    async fn list(&self) -> Result<Vec<Machine>> {
        let ids = self.observer.list().await?;
        Ok(ids.into_iter().map(Machine::with_id).collect())
    }

    async fn destroy(&self, machine: &Machine) -> Result<()> {
        // Delete the secret first. `list` finds only pods and Sandboxes, so a failed `destroy` is
        // retried only while that object exists.
        self.logins.delete_secret(&self.identity.name(&machine.sandbox)).await?;
        self.objects.remove(&machine.sandbox).await
    }

    async fn check(&self) -> Result<()> {
        permissions::check(self.pods.clone().into_client(), self.config.resource).await?;
        self.network.check().await
    }

    async fn prepare(&self, image: &Image, _: &Resources, progress: &Progress) -> Result<()> {
        self.prepuller.pull_on_all_nodes(image, progress).await
    }

    async fn pause(&self, machine: &Machine) -> Result<()> {
        self.require_volume()?;
        self.objects.suspend(&machine.sandbox).await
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
        self.network.require_policies().await?;
        self.bootstrapper.resume(&machine.sandbox, lifetime_left, progress).await
    }

    async fn snapshot(&self, machine: &Machine, new: &NewSnapshot) -> Result<Saved> {
        let observation = self.observer.observe(&machine.sandbox).await?;
        let Some(pod) =
            observation.pod.as_ref().filter(|_| observation.health() == Health::Running)
        else {
            return Err(BackendError::permanent(
                "only a running pod can be saved: resume it first",
            ));
        };
        let link =
            Link::open(self.connect(machine).await?).await.map_err(BackendError::retryable)?;
        self.snapshots.take(&link, pod, new).await
    }

    async fn describe(&self, source: &Source, _: Option<&str>, _: &Progress) -> Result<Described> {
        crate::registry::describe(image_of(source)?, &self.snapshots.registries).await
    }

    async fn derive(
        &self,
        source: Option<&Source>,
        _: Option<&str>,
        config: &ImageConfig,
        new: &NewSnapshot,
    ) -> Result<Saved> {
        self.snapshots.derive(source.map(image_of).transpose()?, config, new).await
    }

    async fn commit(&self, snapshot: &Source, target: &Image) -> Result<()> {
        self.snapshots.commit(image_of(snapshot)?, target).await
    }
}

fn image_of(source: &Source) -> Result<&Image> {
    match source {
        Source::Image(image) if image.is_host() => Err(BackendError::host_is_local()),
        // A node would take this for the beginning of an image's id, and start any image that it has.
        Source::Image(image) if image.reference.trim().starts_with("sha256:") => {
            Err(BackendError::permanent("an image must be given by its name, not by its id"))
        }
        Source::Image(image) => Ok(image),
        Source::Snapshot(_) => Err(BackendError::unsupported("start from a snapshot")),
    }
}
