//! Sandboxes on the gateway's own machine, made from Linux namespaces.
//!
//! All of a sandbox's state is in its folder, so any gateway on the same data folder can take over.
//! The `sandgate-jail` helper does the work that needs a separate process.

mod blocking;
mod cgroup;
mod config;
mod error;
mod host;
mod ids;
mod images;
mod jail;
mod keepers;
mod monitor;
mod network;
mod runtime;
mod sandbox;
mod storage;
mod supplies;

use std::{path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
pub use config::LocalConfig;
pub use images::{ImagesConfig, import_image, remove_imported_image};
pub use network::NetworkConfig;
use sandgate_jail::{Ids, Overlay, Root};
use sandgate_model::{ByteSize, Image, Keeps, Resources, SnapshotId};

use self::{
    error::cannot,
    host::HostImage,
    images::Images,
    jail::Jail,
    monitor::Monitor,
    network::Network,
    runtime::Runtime,
    sandbox::{Marker, SandboxRecord},
    storage::Storage,
};
use crate::{
    Backend, BackendError, Capabilities, Connection, Context, Created, Health, Launch, Machine,
    Progress, Source, error::Result,
};

/// With less memory than this, not even a shell starts.
const MIN_MEMORY: ByteSize = ByteSize::mib(16);
const MIN_DISK: ByteSize = ByteSize::mib(1);

pub struct LocalBackend {
    runtime: Arc<Runtime>,
    storage: Arc<Storage>,
    images: Images,
    host: HostImage,
    monitor: Monitor,
}

impl LocalBackend {
    pub async fn new(config: LocalConfig, context: Context) -> Result<Self> {
        let jail = Arc::new(Jail::new().await.map_err(cannot("load the sandbox helper"))?);
        let storage = Storage::open(&context.data_dir.join("local"), jail.clone())
            .map_err(cannot(format_args!("use the data folder {}", context.data_dir.display())))?;
        let storage = Arc::new(storage);
        let images = Images::open(storage.folder.join("images"), &config.images, jail.clone())?;
        let network = Network::new(&config.network, jail.clone()).await;
        let host = HostImage::new(&context.data_dir, storage.clone(), jail.clone());
        let runtime = Runtime::new(&config, &context, jail, storage.clone(), network)
            .map_err(cannot("set up the local backend"))?;
        let runtime = Arc::new(runtime);
        let monitor = Monitor::start(&runtime).map_err(cannot("watch the machine"))?;
        Ok(Self { runtime, storage, images, host, monitor })
    }

    /// Finds the root file system to start from, and pins its layers in the folder `pins` so that
    /// they are not removed.
    async fn root(&self, launch: &Launch, pins: &Path, progress: &Progress) -> Result<Root> {
        match &launch.source {
            Source::Snapshot(handle) => self
                .storage
                .pin_snapshot(&snapshot_id(handle)?, pins)
                .map_err(cannot("read the snapshot"))?
                .ok_or_else(snapshot_not_found),
            Source::Image(image) if image.is_host() => {
                self.host.pin_root(pins).await.map_err(cannot("build the image `host`"))
            }
            Source::Image(image) => {
                let owner = launch.owner.as_deref();
                let image = self.images.acquire(image, owner, Some(pins), progress).await?;
                let layers =
                    image.layers.iter().map(|layer| self.storage.relative(layer)).collect();
                Ok(Root {
                    mounts: vec![Overlay { target: "/".into(), layers, over_machine: false }],
                    pristine: true,
                    env: image.env,
                    workdir: image.workdir,
                    user: image.user,
                })
            }
        }
    }

    fn limitations(&self, network: bool) -> Vec<String> {
        let ids = match self.runtime.jail.ids {
            Ids::Single => Some(
                "all accounts in a sandbox are one user, so `su` and `chown` have no effect: install \
                 newuidmap, and list the gateway's user in /etc/subuid and /etc/subgid",
            ),
            Ids::Shifted { .. } | Ids::Subordinate { .. } => None,
        };
        let own = [self.storage.unusable_reason, self.runtime.cgroups.limitation(), ids];
        let network = if network { self.runtime.network.limitations() } else { Vec::new() };
        own.into_iter().flatten().map(String::from).chain(network).collect()
    }
}

#[async_trait]
impl Backend for LocalBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            bound_to_node: true,
            pause: Some(Keeps::Processes),
            halt: Some(Keeps::Files),
            snapshot: Some(Keeps::Files),
            commit: true,
            limits_disk_through_agent: true,
            limitations: self.limitations(true),
        }
    }

    fn allocate(&self, launch: &Launch) -> Result<Resources> {
        let asked = &launch.spec.resources;
        let refusal = if asked.gpus > 0 {
            "a local sandbox cannot have a GPU".into()
        } else if launch.spec.own_kernel {
            "a local sandbox cannot have a kernel of its own".into()
        } else if asked.memory < MIN_MEMORY {
            format!("a local sandbox needs at least {MIN_MEMORY} of memory")
        } else if asked.disk.is_some_and(|disk| disk < MIN_DISK) {
            format!("`disk` must be at least {MIN_DISK}, with a unit")
        } else {
            return Ok(Resources { gpu_model: None, ..asked.clone() });
        };
        Err(BackendError::permanent(refusal))
    }

    async fn create(&self, launch: &Launch, progress: &Progress) -> Result<Created> {
        let resources = self.allocate(launch)?;
        if let Some(reason) = self.storage.unusable_reason {
            return Err(BackendError::permanent(reason));
        }
        let (sandbox, network) = (self.runtime.sandbox(&launch.sandbox), launch.spec.network);
        let mut limitations = self.limitations(network);
        match sandbox.health().map_err(cannot("read the sandbox's folder"))? {
            Health::Running | Health::Paused => {
                return Ok(Created { limitations, ..Created::default() });
            }
            Health::Starting | Health::Ended { .. } => self.runtime.destroy(&sandbox).await?,
            Health::Gone => {}
        }
        self.monitor.check_capacity()?;
        self.storage.check_free_space().map_err(cannot("write to the data folder"))?;
        std::fs::create_dir_all(sandbox.pins()).map_err(cannot("make the sandbox's folder"))?;
        let root = self.root(launch, &sandbox.pins(), progress).await?;
        limitations.extend(self.host.limitation(&root).map(String::from));
        let cgroup = self.runtime.cgroups.cgroup_for(&launch.sandbox);
        let record = SandboxRecord { root, resources, network, cgroup };
        self.runtime.start(&sandbox, record, launch.startup_timeout).await?;
        Ok(Created { limitations, ..Created::default() })
    }

    async fn connect(&self, machine: &Machine) -> Result<Connection> {
        let sandbox = self.runtime.sandbox(&machine.sandbox);
        self.runtime.recover(&sandbox).await?;
        match sandbox.connect().await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) => Err(BackendError::retryable(format!("cannot reach the agent: {error}"))),
        }
    }

    async fn inspect(&self, machine: &Machine) -> Result<Health> {
        self.runtime.sandbox(&machine.sandbox).health().map_err(BackendError::undetermined)
    }

    async fn list(&self) -> Result<Vec<Machine>> {
        let ids = self.runtime.list().map_err(BackendError::undetermined)?;
        Ok(ids.into_iter().map(Machine::with_id).collect())
    }

    async fn destroy(&self, machine: &Machine) -> Result<()> {
        self.runtime.destroy(&self.runtime.sandbox(&machine.sandbox)).await
    }

    async fn prepare(&self, image: &Image, _: &Resources, progress: &Progress) -> Result<()> {
        if !image.is_host() {
            self.images.acquire(image, None, None, progress).await?;
            storage::flush(&self.storage.folder).await.map_err(cannot("store the image"))?;
        }
        Ok(())
    }

    async fn pause(&self, machine: &Machine) -> Result<()> {
        self.runtime.pause(&self.runtime.sandbox(&machine.sandbox)).await
    }

    async fn halt(&self, machine: &Machine) -> Result<()> {
        self.runtime.halt(&self.runtime.sandbox(&machine.sandbox)).await
    }

    async fn resume(&self, machine: &Machine, lifetime_left: Duration, _: &Progress) -> Result<()> {
        let sandbox = self.runtime.sandbox(&machine.sandbox);
        if sandbox.has_marker(Marker::Halted) {
            self.monitor.check_capacity()?;
        }
        self.runtime.resume(&sandbox, lifetime_left).await
    }

    async fn snapshot(&self, machine: &Machine, id: &SnapshotId) -> Result<String> {
        self.runtime.snapshot(&self.runtime.sandbox(&machine.sandbox), id.clone()).await?;
        Ok(id.to_string())
    }

    async fn flush_snapshot(&self, _handle: &str) -> Result<()> {
        storage::flush(&self.storage.folder).await.map_err(cannot("store the snapshot"))
    }

    async fn delete_snapshot(&self, handle: &str) -> Result<()> {
        self.runtime.delete_snapshot(&snapshot_id(handle)?).await
    }

    async fn commit(&self, snapshot: &str, target: &Image) -> Result<()> {
        let id = snapshot_id(snapshot)?;
        let root = self.storage.read_snapshot(&id).map_err(cannot("read the snapshot"))?;
        let mounts = root.ok_or_else(snapshot_not_found)?.mounts;
        let layers = mounts.into_iter().flat_map(|overlay| overlay.layers);
        let layers: Vec<_> = layers.map(|layer| self.storage.folder.join(layer)).collect();
        self.images.commit(&self.storage.snapshot(&id).join(storage::PINS), &layers, target).await
    }
}

fn snapshot_not_found() -> BackendError {
    BackendError::permanent("the snapshot is not on this machine")
}

fn snapshot_id(handle: &str) -> Result<SnapshotId> {
    handle.parse().map_err(BackendError::permanent)
}
