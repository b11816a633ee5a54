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
mod snapshot;
mod storage;
mod supplies;

use std::{path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
pub use config::LocalConfig;
pub use images::{ImagesConfig, import_image, remove_imported_image};
pub use network::NetworkConfig;
use sandgate_jail::{Ids, Overlay, Root};
use sandgate_model::{ByteSize, Image, ImageConfig, Keeps, Resources, SnapshotId};

use self::{
    error::cannot,
    host::HostImage,
    images::Images,
    jail::Jail,
    monitor::Monitor,
    network::Network,
    runtime::Runtime,
    sandbox::{Marker, SandboxRecord},
    storage::{Draft, PINS, Storage, own_config},
};
use crate::{
    Audience, Backend, BackendError, CachedImage, Capabilities, Connection, Context, Created,
    Described, Health, Launch, Machine, NewSnapshot, Progress, Saved, Source, error::Result,
    images::MAX_IMAGE_LAYERS,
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
    async fn root(
        &self,
        source: &Source,
        owner: Option<&str>,
        pins: &Path,
        progress: &Progress,
    ) -> Result<Root> {
        match source {
            Source::Snapshot(handle) => self
                .storage
                .pin_snapshot(&snapshot_id(handle)?, pins)
                .map_err(cannot("read the snapshot"))?
                .ok_or_else(snapshot_not_found),
            Source::Image(image) if image.is_host() => {
                self.host.pin_root(pins).await.map_err(cannot("build the image `host`"))
            }
            Source::Image(image) => {
                let image = self.images.acquire(image, owner, Some(pins), progress).await?;
                let layers =
                    image.layers.iter().map(|layer| self.storage.relative(layer)).collect();
                let overlay = Overlay { target: "/".into(), layers, over_machine: false };
                Ok(pristine_root(vec![overlay], &image.config))
            }
        }
    }

    async fn publish_derived(
        &self,
        draft: &Draft,
        source: Option<&Source>,
        owner: Option<&str>,
        config: &ImageConfig,
        id: &SnapshotId,
    ) -> Result<()> {
        let mounts = match source {
            Some(source) => {
                self.root(source, owner, &draft.pins(), &Progress::default()).await?.mounts
            }
            None => {
                // An overlay needs a layer, even an empty one.
                let empty = draft.files.join("0");
                self.runtime.jail.create_folder(&empty).map_err(cannot("store the image"))?;
                let layers = vec![self.storage.relative(&empty)];
                vec![Overlay { target: "/".into(), layers, over_machine: false }]
            }
        };
        let publish =
            |()| self.storage.publish_without_layer(draft, &pristine_root(mounts, config), id);
        draft.set_config(config).and_then(publish).map_err(cannot("store the image"))
    }

    fn snapshot_root(&self, id: &SnapshotId) -> Result<Root> {
        self.storage
            .read_snapshot(id)
            .map_err(cannot("read the snapshot"))?
            .ok_or_else(snapshot_not_found)
    }

    /// `has_new_layer` says whether the snapshot's top layer is its own.
    fn saved(&self, id: &SnapshotId, has_new_layer: bool) -> Result<Saved> {
        let root = self.snapshot_root(id)?;
        let top = root.mounts.iter().flat_map(|it| &it.layers).next().filter(|_| has_new_layer);
        Ok(Saved {
            handle: id.to_string(),
            size: Some(self.storage.size_of(&root)),
            added_bytes: top
                .map_or(0, |it| storage::size_of(storage::layer_of(&self.storage.folder.join(it)))),
            is_portable: root
                .mounts
                .iter()
                .all(|it| !it.over_machine && it.layers.len() <= MAX_IMAGE_LAYERS),
        })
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
            build: true,
            saves_to_storage: false,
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
        let root =
            self.root(&launch.source, launch.owner.as_deref(), &sandbox.pins(), progress).await?;
        limitations.extend(self.host.limitation(&root).map(String::from));
        let cgroup = self.runtime.cgroups.cgroup_for(&launch.sandbox);
        let record =
            SandboxRecord { root, resources, network, for_build: launch.for_build, cgroup };
        self.runtime.start(&sandbox, record, launch.startup_timeout).await?;
        Ok(Created { limitations, ..Created::default() })
    }

    async fn connect(&self, machine: &Machine) -> Result<Connection> {
        let sandbox = self.runtime.sandbox(&machine.sandbox);
        self.runtime.recover(&sandbox).await?;
        match sandbox.connect().await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) => {
                let cause = sandbox.cause_of_end().await.unwrap_or_else(|| error.to_string());
                Err(BackendError::retryable(format!("cannot reach the agent: {cause}")))
            }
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

    async fn snapshot(&self, machine: &Machine, new: &NewSnapshot) -> Result<Saved> {
        self.runtime.snapshot(&self.runtime.sandbox(&machine.sandbox), new.id.clone()).await?;
        self.saved(&new.id, true)
    }

    async fn describe(
        &self,
        source: &Source,
        owner: Option<&str>,
        progress: &Progress,
    ) -> Result<Described> {
        let (id, config) = match source {
            Source::Image(image) if image.is_host() => ("host".into(), host::config()),
            Source::Image(image) => {
                let image = self.images.acquire(image, owner, None, progress).await?;
                (image.id, image.config)
            }
            Source::Snapshot(handle) => {
                let pins = self.storage.snapshot(&snapshot_id(handle)?).join(PINS);
                let read = || Ok(own_config(&pins)?.or(Images::pinned_config(&pins)?));
                let config = read().map_err(cannot("read the snapshot"))?;
                self.snapshot_root(&snapshot_id(handle)?)?;
                (handle.clone(), config.unwrap_or_else(host::config))
            }
        };
        Ok(Described { id, digest: None, config })
    }

    async fn derive(
        &self,
        source: Option<&Source>,
        owner: Option<&str>,
        config: &ImageConfig,
        new: &NewSnapshot,
    ) -> Result<Saved> {
        let _lock = self.runtime.snapshot_locks.lock(new.id.clone()).await;
        let draft =
            self.storage.draft_snapshot(&new.id, None).map_err(cannot("store the image"))?;
        let published = self.publish_derived(&draft, source, owner, config, &new.id).await;
        published.and(self.storage.discard_draft(draft).map_err(cannot("store the image")))?;
        self.saved(&new.id, false)
    }

    fn has_snapshot(&self, handle: &str) -> bool {
        snapshot_id(handle).is_ok_and(|id| self.storage.snapshot(&id).try_exists().unwrap_or(true))
    }

    async fn flush_snapshot(&self, _handle: &str) -> Result<()> {
        storage::flush(&self.storage.folder).await.map_err(cannot("store the snapshot"))
    }

    async fn delete_snapshot(&self, handle: &str) -> Result<()> {
        self.runtime.delete_snapshot(&snapshot_id(handle)?).await
    }

    async fn commit(&self, snapshot: &Source, target: &Image) -> Result<()> {
        let Source::Snapshot(handle) = snapshot else { return Err(snapshot_not_found()) };
        let id = snapshot_id(handle)?;
        let mounts = self.snapshot_root(&id)?.mounts;
        if mounts.iter().any(|overlay| overlay.over_machine) {
            return Err(BackendError::permanent(format_args!(
                "cannot push the image `{}`: the sandbox runs on `host`, whose files stay on this machine",
                target.reference
            )));
        }
        let layers = mounts.into_iter().flat_map(|overlay| overlay.layers);
        let layers: Vec<_> = layers.map(|layer| self.storage.folder.join(layer)).collect();
        self.images.commit(&self.storage.snapshot(&id).join(PINS), &layers, target).await
    }

    async fn cached_images(&self, known: &[Audience]) -> Result<Vec<CachedImage>> {
        self.images.list(known).await
    }

    async fn remove_cached_image(&self, image: &CachedImage) -> Result<()> {
        self.images.remove(image).await
    }
}

/// The root of an image on which no sandbox has run.
fn pristine_root(mounts: Vec<Overlay>, config: &ImageConfig) -> Root {
    let (workdir, user) = (config.working_dir().map(String::from), config.user().map(String::from));
    Root { mounts, pristine: true, env: config.env.clone().unwrap_or_default(), workdir, user }
}

fn snapshot_not_found() -> BackendError {
    BackendError::permanent("the snapshot is not on this machine")
}

fn snapshot_id(handle: &str) -> Result<SnapshotId> {
    handle.parse().map_err(BackendError::permanent)
}
