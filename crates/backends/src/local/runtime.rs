//! Changes a sandbox's state: boot, pause, halt and destroy.

use std::{fs, io, path::PathBuf, sync::Arc, time::Duration};

use sandgate_jail::{Plan, Resource, Task, entry};
use sandgate_model::{SandboxId, SnapshotId};
use tokio::time::timeout;

use super::{
    blocking::blocking,
    cgroup::{self, Cgroups},
    config::LocalConfig,
    error::cannot,
    jail::Jail,
    keepers::KeeperLauncher,
    network::Network,
    sandbox::{Init, Marker, Sandbox, SandboxRecord, eviction_cause},
    storage::{self, Storage, if_present},
};
use crate::{BackendError, Context, KeyedMutex, error::Result};

/// How long to wait for killed processes. They take longer only if they are stuck in the kernel.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Runtime {
    pub jail: Arc<Jail>,
    pub cgroups: Cgroups,
    pub network: Network,
    pub storage: Arc<Storage>,
    /// The folder that holds the sandboxes of this backend only.
    folder: PathBuf,
    keepers: Arc<KeeperLauncher>,
    max_processes: u32,
    sandbox_locks: KeyedMutex<SandboxId>,
    /// Makes the deletion of a snapshot wait until this process has finished taking it.
    pub snapshot_locks: KeyedMutex<SnapshotId>,
}

impl Runtime {
    pub(super) fn new(
        config: &LocalConfig,
        context: &Context,
        jail: Arc<Jail>,
        storage: Arc<Storage>,
        network: Network,
    ) -> io::Result<Self> {
        let owner = format!("{}-{}", context.deployment, context.name);
        let folder = storage.folder.join("sandboxes").join(&owner);
        fs::create_dir_all(&folder)?;
        Ok(Self {
            keepers: KeeperLauncher::new(jail.clone(), storage.folder.clone())?,
            jail,
            cgroups: Cgroups::find(owner),
            network,
            storage,
            folder,
            max_processes: config.max_processes.get(),
            sandbox_locks: KeyedMutex::default(),
            snapshot_locks: KeyedMutex::default(),
        })
    }

    pub(super) fn sandbox(&self, id: &SandboxId) -> Sandbox {
        Sandbox { id: id.clone(), folder: self.folder.join(id.as_str()) }
    }

    pub(super) fn list(&self) -> io::Result<Vec<SandboxId>> {
        let id = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
        fs::read_dir(&self.folder)?.filter_map(|entry| entry.map(id).transpose()).collect()
    }

    /// Lists all sandboxes in the data folder, including those of other backends.
    pub(super) fn all_on_machine(&self) -> Vec<Sandbox> {
        let children = |folder: PathBuf| storage::children(&folder).unwrap_or_default();
        let sandbox = |folder: PathBuf| {
            Some(Sandbox { id: folder.file_name()?.to_str()?.parse().ok()?, folder })
        };
        children(self.folder.with_file_name(""))
            .into_iter()
            .flat_map(children)
            .filter_map(sandbox)
            .collect()
    }

    pub(super) async fn start(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        record: SandboxRecord,
        deadline: Duration,
    ) -> Result<()> {
        self.run_exclusive(sandbox, async move |this, sandbox| {
            this.boot(&sandbox, record, deadline).await
        })
        .await
    }

    pub(super) async fn pause(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        self.run_exclusive(sandbox, async |this, sandbox| {
            let pause = async {
                if !sandbox.has_marker(Marker::Halted) {
                    sandbox.init()?.ok_or_else(already_ended)?;
                    this.freeze(&sandbox, Marker::Paused).await?;
                }
                Ok(())
            };
            pause.await.map_err(cannot("pause the sandbox"))
        })
        .await
    }

    pub(super) async fn halt(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        self.run_exclusive(sandbox, async |this, sandbox| {
            // If the disk is too full for the marker, end the processes anyway. A retry then writes
            // the marker.
            let marked = sandbox.set_marker(Marker::Halted).map_err(cannot("keep the sandbox"));
            this.kill_and_clean_up(&sandbox).await.and(marked)?;
            storage::flush(&sandbox.folder).await.map_err(cannot("keep the sandbox"))
        })
        .await
    }

    pub(super) async fn resume(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        deadline: Duration,
    ) -> Result<()> {
        self.run_exclusive(sandbox, async move |this, sandbox| {
            let failed = || cannot("resume the sandbox");
            // An evicted sandbox can be restarted if it has been halted and the eviction did not
            // remove its files.
            if let Some(resource) = sandbox
                .evicted_for()
                .filter(|it| it.is_on_disk() || !sandbox.has_marker(Marker::Halted))
            {
                return Err(BackendError::permanent(eviction_cause(resource)));
            }
            if !sandbox.has_marker(Marker::Halted) {
                sandbox.init().and_then(|init| init.ok_or_else(already_ended)).map_err(failed())?;
                return this.thaw(&sandbox, Marker::Paused).await.map_err(failed());
            }
            // An earlier halt or resume may have been interrupted.
            this.kill_and_clean_up(&sandbox).await?;
            this.storage.check_free_space().map_err(cannot("write to the data folder"))?;
            let mut record = sandbox.record().map_err(failed())?;
            record.root.pristine = false;
            record.cgroup = this.cgroups.cgroup_for(&sandbox.id);
            this.clear_previous_run(&sandbox).map_err(failed())?;
            this.boot(&sandbox, record, deadline).await?;
            sandbox.clear_marker(Marker::Halted).map_err(failed())
        })
        .await
    }

    /// Thaws a sandbox whose gateway died in the middle of a snapshot.
    pub(super) async fn recover(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        if !sandbox.has_marker(Marker::FrozenForSnapshot) {
            return Ok(());
        }
        self.run_exclusive(sandbox, async |this, sandbox| {
            if sandbox.has_marker(Marker::FrozenForSnapshot) && !sandbox.has_marker(Marker::Paused)
            {
                this.thaw(&sandbox, Marker::FrozenForSnapshot)
                    .await
                    .map_err(cannot("thaw the sandbox"))?;
            }
            Ok(())
        })
        .await
    }

    /// Kills the sandbox's processes, and records the cause for [`Sandbox::health`]. Returns false,
    /// and evicts nothing, if the sandbox has been halted.
    pub(super) async fn evict(&self, sandbox: &Sandbox, resource: Resource) -> Result<bool> {
        // Do not take the sandbox's lock, because the machine cannot wait for a snapshot to finish.
        // Write the marker before checking for a halt, so that either the files are kept or a
        // restart can say why they are gone.
        sandbox.mark_evicted(resource).map_err(cannot("mark the sandbox"))?;
        if sandbox.has_marker(Marker::Halted) {
            return sandbox
                .clear_marker(Marker::Evicted(resource))
                .map(|()| false)
                .map_err(cannot("mark the sandbox"));
        }
        self.kill_and_clean_up(sandbox).await.map(|()| true)
    }

    pub(super) async fn destroy(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        // Kill before taking the lock, so that a workload cannot delay its end by stalling another
        // operation.
        if let Ok(Some(init)) = sandbox.init() {
            init.kill().map_err(BackendError::undetermined)?;
        }
        self.run_exclusive(sandbox, async |this, sandbox| {
            this.kill_and_clean_up(&sandbox).await?;
            let discarded = blocking(move || this.storage.discard(&sandbox.folder)).await;
            discarded.map_err(cannot("remove the sandbox's files"))
        })
        .await
    }

    /// Runs `change` under the sandbox's lock. Once started, the change runs to completion even if
    /// the caller is cancelled.
    pub(super) async fn run_exclusive<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        change: impl FnOnce(Arc<Self>, Sandbox) -> F,
    ) -> Result<()> {
        let lock = self.sandbox_locks.lock(sandbox.id.clone()).await;
        let change = change(self.clone(), sandbox.clone());
        let task = tokio::spawn(async move {
            let _lock = lock;
            change.await
        });
        task.await.map_err(BackendError::undetermined)?
    }

    async fn boot(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        record: SandboxRecord,
        deadline: Duration,
    ) -> Result<()> {
        let network = record.network;
        let launch = async {
            let (this, own) = (self.clone(), sandbox.clone());
            self.keepers
                .boot(&blocking(move || this.prepare(&own, record, deadline)).await?)
                .await?;
            sandbox.init()
        };
        let failure = match launch.await.map_err(cannot("start the sandbox"))? {
            None => cannot("start the sandbox")(already_ended()),
            Some(init) if network => match self.network.attach(init.pid).await {
                Ok(_) => return Ok(()),
                Err(error) => cannot("connect the sandbox's network")(error),
            },
            Some(_) => return Ok(()),
        };
        // The agent exits at once if, for one, the image's `USER` does not exist.
        Err(sandbox.cause_of_end().await.map_or(failure, BackendError::permanent))
    }

    /// Creates the folders and the cgroup that the keeper process needs, and returns the keeper's
    /// plan.
    fn prepare(
        &self,
        sandbox: &Sandbox,
        record: SandboxRecord,
        deadline: Duration,
    ) -> io::Result<Plan> {
        // Save the record first, because cleanup finds the cgroup through the record.
        sandbox.save(&record)?;
        for name in [entry::CHANGES, entry::WORK] {
            let folder = sandbox.folder.join(name);
            if !folder.exists() {
                self.jail.create_folder(&folder)?;
            }
        }
        if let Some(cgroup) = &record.cgroup {
            cgroup::create(cgroup, &record.resources, self.max_processes)?;
        }
        Ok(Plan {
            folder: self.storage.relative(&sandbox.folder),
            root: record.root,
            for_build: record.for_build,
            resolv_conf: if record.network { self.network.resolv_conf() } else { String::new() },
            cgroup: record.cgroup,
            memory_bytes: record.resources.memory.0,
            max_processes: self.max_processes,
            cpus: record.resources.whole_cpus(),
            deadline,
        })
    }

    fn clear_previous_run(&self, sandbox: &Sandbox) -> io::Result<()> {
        for name in [entry::INIT, entry::SOCKET] {
            if_present(fs::remove_file(sandbox.folder.join(name)))?;
        }
        let mut markers = Resource::ALL.into_iter().map(Marker::Evicted).chain([Marker::Paused]);
        markers.try_for_each(|marker| sandbox.clear_marker(marker))?;
        self.storage.discard(&sandbox.folder.join(entry::WORK))
    }

    /// Kills the sandbox's processes and removes its cgroup.
    async fn kill_and_clean_up(&self, sandbox: &Sandbox) -> Result<()> {
        // An unreadable record was never completely written, so no cgroup was created for it.
        let cgroup = sandbox.record().ok().and_then(|record| record.cgroup);
        let end = async {
            let init = sandbox.init()?;
            init.as_ref().map(Init::kill).transpose()?;
            if let Some(cgroup) = &cgroup {
                // With cgroup v1, frozen processes do not die until they are thawed.
                if_present(cgroup::thaw(cgroup))?;
            }
            if let Some(init) = init {
                init.wait_for_exit().await?;
            }
            match &cgroup {
                Some(cgroup) => cgroup::remove(cgroup).await,
                None => Ok(()),
            }
        };
        let outcome = timeout(EXIT_TIMEOUT, end).await.unwrap_or_else(|late| Err(late.into()));
        outcome
            .map_err(|error| BackendError::undetermined(format!("cannot end the sandbox: {error}")))
    }

    pub(super) async fn freeze(&self, sandbox: &Sandbox, marker: Marker) -> io::Result<()> {
        sandbox.set_marker(marker)?;
        let frozen = self.suspend(sandbox, true).await;
        if frozen.is_err() {
            self.thaw(sandbox, marker).await?;
        }
        frozen
    }

    pub(super) async fn thaw(&self, sandbox: &Sandbox, marker: Marker) -> io::Result<()> {
        self.suspend(sandbox, false).await?;
        sandbox.clear_marker(marker)
    }

    async fn suspend(&self, sandbox: &Sandbox, stop: bool) -> io::Result<()> {
        let Some(init) = sandbox.init()? else { return Ok(()) };
        match sandbox.record()?.cgroup {
            Some(cgroup) if stop => cgroup::freeze(&cgroup).await,
            Some(cgroup) => cgroup::thaw(&cgroup),
            None => self
                .jail
                .run(&sandbox.folder, Task::Suspend { init: init.pid, stop })
                .await
                .map(drop),
        }
    }
}

fn already_ended() -> io::Error {
    io::Error::other("its processes have ended")
}
