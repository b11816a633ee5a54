//! Changing a sandbox's state: boot, pause, halt, snapshot and destroy.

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
    keepers::Keepers,
    network::Network,
    sandbox::{Init, Mark, Record, Sandbox, eviction_cause},
    storage::{self, Storage, if_present},
};
use crate::{BackendError, Context, KeyedMutex, error::Result};

/// Killed processes take longer only if they are stuck in the kernel.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Runtime {
    pub jail: Arc<Jail>,
    pub cgroups: Cgroups,
    pub network: Network,
    pub storage: Arc<Storage>,
    /// Holds this backend's sandboxes, and no other's.
    folder: PathBuf,
    keepers: Arc<Keepers>,
    max_processes: u32,
    sandbox_locks: KeyedMutex<SandboxId>,
    /// Makes the deletion of a snapshot wait until this process has finished taking it.
    snapshot_locks: KeyedMutex<SnapshotId>,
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
            keepers: Keepers::new(jail.clone(), storage.folder.clone())?,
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

    /// Also the sandboxes of other backends on this data folder.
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
        record: Record,
        deadline: Duration,
    ) -> Result<()> {
        self.in_turn(sandbox, async move |this, sandbox| {
            this.boot(&sandbox, record, deadline).await
        })
        .await
    }

    pub(super) async fn pause(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        self.in_turn(sandbox, async |this, sandbox| {
            let pause = async {
                if !sandbox.is(Mark::Halted) {
                    sandbox.init()?.ok_or_else(ended)?;
                    this.freeze(&sandbox, Mark::Paused).await?;
                }
                Ok(())
            };
            pause.await.map_err(cannot("pause the sandbox"))
        })
        .await
    }

    pub(super) async fn halt(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        self.in_turn(sandbox, async |this, sandbox| {
            // On a disk too full for the mark, the processes end all the same, and a later try sets it.
            let marked = sandbox.mark(Mark::Halted).map_err(cannot("keep the sandbox"));
            this.end(&sandbox).await.and(marked)?;
            storage::flush(&sandbox.folder).await.map_err(cannot("keep the sandbox"))
        })
        .await
    }

    pub(super) async fn resume(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        deadline: Duration,
    ) -> Result<()> {
        self.in_turn(sandbox, async move |this, sandbox| {
            let failed = || cannot("resume the sandbox");
            // One that lost only its processes can be restarted.
            if let Some(resource) =
                sandbox.evicted_for().filter(|it| it.is_on_disk() || !sandbox.is(Mark::Halted))
            {
                return Err(BackendError::permanent(eviction_cause(resource)));
            }
            if !sandbox.is(Mark::Halted) {
                sandbox.init().and_then(|init| init.ok_or_else(ended)).map_err(failed())?;
                return this.thaw(&sandbox, Mark::Paused).await.map_err(failed());
            }
            // An earlier halt or resume may have been cut short.
            this.end(&sandbox).await?;
            this.storage.require_room().map_err(cannot("write to the data folder"))?;
            let mut record = sandbox.record().map_err(failed())?;
            record.root.pristine = false;
            record.cgroup = this.cgroups.place(&sandbox.id);
            this.forget_last_run(&sandbox).map_err(failed())?;
            this.boot(&sandbox, record, deadline).await?;
            sandbox.unmark(Mark::Halted).map_err(failed())
        })
        .await
    }

    pub(super) async fn snapshot(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        id: SnapshotId,
    ) -> Result<()> {
        let snapshot_lock = self.snapshot_locks.lock(id.clone()).await;
        self.in_turn(sandbox, async move |this, sandbox| {
            let _snapshot_lock = snapshot_lock;
            let take = async {
                if this.storage.snapshot(&id).try_exists()? {
                    return Ok(());
                }
                let root = sandbox.record()?.root;
                let save = this.storage.save_changes(&sandbox.folder, root, &id);
                if sandbox.is(Mark::Paused) {
                    return save.await;
                }
                this.freeze(&sandbox, Mark::Held).await?;
                let saved = save.await;
                this.thaw(&sandbox, Mark::Held).await.and(saved)
            };
            let taken = take.await;
            // An eviction does not wait its turn, and may have removed files before they were copied.
            if let Some(resource) = sandbox.evicted_for().filter(|resource| resource.is_on_disk()) {
                this.storage.delete_snapshot(&id).map_err(cannot("delete the snapshot"))?;
                return Err(BackendError::permanent(eviction_cause(resource)));
            }
            taken.map_err(cannot("take the snapshot"))
        })
        .await
    }

    pub(super) async fn delete_snapshot(&self, id: &SnapshotId) -> Result<()> {
        let _lock = self.snapshot_locks.lock(id.clone()).await;
        self.storage.delete_snapshot(id).map_err(cannot("delete the snapshot"))
    }

    /// Thaws a sandbox whose gateway died in the middle of a snapshot.
    pub(super) async fn recover(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        if !sandbox.is(Mark::Held) {
            return Ok(());
        }
        self.in_turn(sandbox, async |this, sandbox| {
            if sandbox.is(Mark::Held) && !sandbox.is(Mark::Paused) {
                this.thaw(&sandbox, Mark::Held).await.map_err(cannot("thaw the sandbox"))?;
            }
            Ok(())
        })
        .await
    }

    /// Ends its processes, and leaves the cause for [`Sandbox::health`]. False if it has been halted.
    pub(super) async fn evict(&self, sandbox: &Sandbox, resource: Resource) -> Result<bool> {
        // Out of turn, since the machine cannot wait for a snapshot. The mark comes before the look for
        // a halt, so either the files are kept, or the restart says why they are gone.
        sandbox.mark_evicted(resource).map_err(cannot("mark the sandbox"))?;
        if sandbox.is(Mark::Halted) {
            return sandbox
                .unmark(Mark::Evicted(resource))
                .map(|()| false)
                .map_err(cannot("mark the sandbox"));
        }
        self.end(sandbox).await.map(|()| true)
    }

    pub(super) async fn destroy(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        // Ahead of its turn, so that a workload cannot put off its end by stalling another change.
        if let Ok(Some(init)) = sandbox.init() {
            init.kill().map_err(BackendError::undetermined)?;
        }
        self.in_turn(sandbox, async |this, sandbox| {
            this.end(&sandbox).await?;
            let discarded = blocking(move || this.storage.discard(&sandbox.folder)).await;
            discarded.map_err(cannot("remove the sandbox's files"))
        })
        .await
    }

    /// Runs one change to a sandbox at a time, and runs it to its end even if the caller gives up.
    async fn in_turn<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        change: impl FnOnce(Arc<Self>, Sandbox) -> F,
    ) -> Result<()> {
        let turn = self.sandbox_locks.lock(sandbox.id.clone()).await;
        let change = change(self.clone(), sandbox.clone());
        let task = tokio::spawn(async move {
            let _turn = turn;
            change.await
        });
        task.await.map_err(BackendError::undetermined)?
    }

    async fn boot(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        record: Record,
        deadline: Duration,
    ) -> Result<()> {
        let network = record.network;
        let launch = async {
            let (this, own) = (self.clone(), sandbox.clone());
            self.keepers
                .boot(&blocking(move || this.prepare(&own, record, deadline)).await?)
                .await?;
            sandbox.init()?.ok_or_else(ended)
        };
        let init = launch.await.map_err(cannot("start the sandbox"))?;
        if network {
            self.network.attach(init.pid).await.map_err(cannot("connect the sandbox's network"))?;
        }
        Ok(())
    }

    /// Makes what the keeper needs, and returns its plan.
    fn prepare(&self, sandbox: &Sandbox, record: Record, deadline: Duration) -> io::Result<Plan> {
        // First, since it is how the cgroup is found again.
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
            resolv_conf: if record.network { self.network.resolv_conf() } else { String::new() },
            cgroup: record.cgroup,
            memory_bytes: record.resources.memory.0,
            max_processes: self.max_processes,
            cpus: record.resources.whole_cpus(),
            deadline,
        })
    }

    fn forget_last_run(&self, sandbox: &Sandbox) -> io::Result<()> {
        for name in [entry::INIT, entry::SOCKET] {
            if_present(fs::remove_file(sandbox.folder.join(name)))?;
        }
        let mut marks = Resource::ALL.into_iter().map(Mark::Evicted).chain([Mark::Paused]);
        marks.try_for_each(|mark| sandbox.unmark(mark))?;
        self.storage.discard(&sandbox.folder.join(entry::WORK))
    }

    /// Leaves no process and no cgroup.
    async fn end(&self, sandbox: &Sandbox) -> Result<()> {
        // A record that cannot be read was never finished, so nothing was made from it.
        let cgroup = sandbox.record().ok().and_then(|record| record.cgroup);
        let end = async {
            let init = sandbox.init()?;
            init.as_ref().map(Init::kill).transpose()?;
            if let Some(cgroup) = &cgroup {
                // Under version 1, frozen processes do not die.
                if_present(cgroup::thaw(cgroup))?;
            }
            if let Some(init) = init {
                init.ended().await?;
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

    async fn freeze(&self, sandbox: &Sandbox, why: Mark) -> io::Result<()> {
        sandbox.mark(why)?;
        let frozen = self.suspend(sandbox, true).await;
        if frozen.is_err() {
            self.thaw(sandbox, why).await?;
        }
        frozen
    }

    async fn thaw(&self, sandbox: &Sandbox, why: Mark) -> io::Result<()> {
        self.suspend(sandbox, false).await?;
        sandbox.unmark(why)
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

fn ended() -> io::Error {
    io::Error::other("its processes have ended")
}
