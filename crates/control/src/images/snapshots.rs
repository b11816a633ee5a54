//! Making, keeping and removing snapshots.
//!
//! A snapshot's row is written before the backend is asked, with an expiry that its gateway keeps renewing.
//! If that gateway dies, the row expires and any replica deletes what was made.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_backends::{BackendError, NewSnapshot, Saved, Source};
use sandgate_link::calls::Env;
use sandgate_model::{
    ImageConfig, Keeps, Sandbox, SandboxId, Snapshot, SnapshotId, StoredImage, lifecycle::LEASE,
};
use sandgate_store::Store;

use crate::{
    Error, Result,
    auth::Caller,
    backends::{Backends, ConfiguredBackend, machine_of},
    lifecycle::{Machines, Records},
    metering::Recorder,
    now,
    scheduler::{Kept, Quotas, StoredImages, find_snapshot},
    tasks::Tasks,
};

/// How far ahead a gateway keeps the expiry of a snapshot that it is working on.
pub(super) const WORKING_TIME: Duration = LEASE.saturating_mul(2);
/// A remote backend may finish a snapshot this long after the gateway that asked for it has died.
const LATEST_FINISH: Duration = Duration::from_secs(600);

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Snapshots {
    store: Store,
    backends: Arc<Backends>,
    stored: Arc<StoredImages>,
    records: Arc<Records>,
    machines: Arc<Machines>,
    quotas: Arc<Quotas>,
    recorder: Arc<Recorder>,
    tasks: Tasks,
}

/// A snapshot that is in no list, and expires unless it is kept, named or cached.
pub(super) struct Made {
    pub snapshot: Snapshot,
    pub added_bytes: u64,
    /// The sandbox's variables, if its agent gave them.
    pub variables: Env,
}

impl Snapshots {
    /// Refuses a backend whose snapshots keep less than `least`.
    pub async fn take(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        least: Keeps,
    ) -> Result<Snapshot> {
        let store = self.store.clone();
        let keep = |snapshot| async move {
            store.update_snapshot(&snapshot, None).await?.then_some(snapshot).ok_or_else(expired)
        };
        self.take_and(caller, id, least, keep).await
    }

    /// Takes a durable snapshot, which `keep` must then keep from expiring.
    pub(super) async fn take_and<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        least: Keeps,
        keep: impl FnOnce(Snapshot) -> F + Send + 'static,
    ) -> Result<T> {
        let sandbox = self.records.running_or_paused(caller, id).await?;
        let backend = self.backends.of(&sandbox)?;
        let keeps_enough = backend.capabilities.snapshot.is_none_or(|keeps| keeps >= least);
        backend.require(keeps_enough, "save processes in a snapshot")?;
        let take = |this: Arc<Self>| async move {
            let timer = this.recorder.timer(&sandbox, "snapshot");
            let taken = async {
                let _claim = this.quotas.claim(sandbox.owner.as_deref(), Kept::Snapshots).await?;
                let snapshot = this.make(&sandbox, WORKING_TIME).await?.snapshot;
                keep(this.make_durable(&snapshot, true).await?).await
            };
            timer.finish(taken.await)
        };
        self.tasks.detach(self, take).await
    }

    pub async fn list(&self, caller: &Caller) -> Result<Vec<Snapshot>> {
        Ok(self.store.snapshots(caller.scope()).await?)
    }

    pub async fn get(&self, caller: &Caller, id: &SnapshotId) -> Result<Snapshot> {
        find_snapshot(&self.store, caller, id).await
    }

    /// Sandboxes that were started from it are unharmed.
    pub async fn delete(self: &Arc<Self>, caller: &Caller, id: &SnapshotId) -> Result<()> {
        let snapshot = self.get(caller, id).await?;
        match snapshot.is_pushed() {
            true => self.backends.require_own(snapshot.created_at)?,
            false => drop(self.backends.of_snapshot(&snapshot)?),
        }
        let delete = |this: Arc<Self>| async move {
            if let Some(name) = this.store.delete_unnamed_snapshot(&snapshot.id).await? {
                let id = snapshot.id;
                return Err(Error::Conflict(format!(
                    "snapshot {id} is what the template or image `{name}` starts from; remove that instead"
                )));
            }
            this.remove(&[snapshot]).await
        };
        self.tasks.detach(self, delete).await
    }

    /// Saves a sandbox.
    pub(super) async fn make(&self, sandbox: &Sandbox, needed_for: Duration) -> Result<Made> {
        let backend = self.backends.of(sandbox)?;
        backend.require_saving(backend.capabilities.snapshot.is_some(), "take a snapshot")?;
        let keeps = backend.capabilities.snapshot.unwrap_or(Keeps::Workspace);
        let (snapshot, new) =
            self.begin(backend, Snapshot::of(sandbox, SnapshotId::random(), keeps, now())).await?;
        let save = async {
            // To save processes, a backend pauses the machine. Otherwise the workload runs on during a
            // slow copy, so a stop must not wait for it.
            let exclusive = Some(self.machines.lock(&sandbox.id).await);
            let variables = self.machines.save_variables(sandbox).await;
            let exclusive = exclusive.filter(|_| keeps == Keeps::Processes);
            let saved = backend.driver.snapshot(&machine_of(sandbox), &new).await?;
            drop(exclusive);
            self.machines.record_stale_until(&sandbox.id).await?;
            Ok((saved, variables))
        };
        self.finish(snapshot, needed_for, save).await
    }

    /// Fills the blank record `snapshot` with the files of `source`, or with none, and with `config`.
    pub(super) async fn derive(
        &self,
        snapshot: Snapshot,
        source: Option<&Source>,
        config: &ImageConfig,
    ) -> Result<Made> {
        let backend = self.backends.of_snapshot(&snapshot)?;
        let (owner, (snapshot, new)) =
            (snapshot.owner.clone(), self.begin(backend, snapshot).await?);
        let save = async {
            Ok((
                backend.driver.derive(source, owner.as_deref(), config, &new).await?,
                Some(Env::new()),
            ))
        };
        self.finish(snapshot, WORKING_TIME, save).await
    }

    /// Returns once the snapshot would survive a power cut, and with `share` once it is in the storage
    /// registry too. Discards the snapshot if that fails.
    pub(super) async fn make_durable(&self, snapshot: &Snapshot, share: bool) -> Result<Snapshot> {
        let work = async {
            self.backends.of_snapshot(snapshot)?.driver.flush_snapshot(&snapshot.handle).await?;
            if share { self.stored.push(snapshot).await } else { Ok(snapshot.clone()) }
        };
        self.work_on(&snapshot.id, work).await
    }

    async fn begin(
        &self,
        backend: &ConfiguredBackend,
        mut snapshot: Snapshot,
    ) -> Result<(Snapshot, NewSnapshot)> {
        let place =
            self.stored.place_of(&snapshot).filter(|_| backend.capabilities.saves_to_storage);
        let stored = place.as_ref().map(|place| self.stored.image(place)).transpose()?;
        snapshot.stored = place.map(|place| StoredImage { is_only_copy: true, ..place });
        self.store.insert_snapshot(&snapshot, now() + WORKING_TIME).await?;
        let new = NewSnapshot { id: snapshot.id.clone(), stored };
        Ok((snapshot, new))
    }

    async fn finish(
        &self,
        mut snapshot: Snapshot,
        needed_for: Duration,
        save: impl Future<Output = Result<(Saved, Option<Env>)>>,
    ) -> Result<Made> {
        let id = snapshot.id.clone();
        let work = async {
            let (Saved { handle, size, added_bytes, is_portable }, variables) = save.await?;
            // A stored image has no variables, so without them only the backend's own copy is whole.
            if snapshot.is_only_stored() && variables.is_none() {
                return Err(BackendError::retryable(
                    "the sandbox's agent did not give its variables",
                )
                .into());
            }
            (snapshot.handle, snapshot.size) = (handle, size);
            snapshot.is_portable = is_portable && variables.is_some();
            snapshot.stored.iter_mut().for_each(|stored| stored.is_pushed = true);
            let variables = variables.unwrap_or_default();
            self.stored.seal(&mut snapshot, &variables);
            let is_recorded =
                self.store.update_snapshot(&snapshot, Some(now() + needed_for)).await?;
            is_recorded.then_some(Made { snapshot, added_bytes, variables }).ok_or_else(expired)
        };
        self.work_on(&id, work).await
    }

    /// Keeps the snapshot from expiring during `work`, and discards it if that fails.
    async fn work_on<T>(
        &self,
        id: &SnapshotId,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let renew = async {
            loop {
                tokio::time::sleep(LEASE / 4).await;
                self.store.extend_snapshot(id, now() + WORKING_TIME).await.ok();
            }
        };
        let outcome = tokio::select! { outcome = work => outcome, never = renew => never };
        if outcome.is_err() {
            self.discard(id).await.ok();
        }
        outcome
    }

    /// If this fails for a temporary snapshot, the snapshot is left to expire.
    pub(super) async fn discard(&self, id: &SnapshotId) -> Result<()> {
        self.remove(self.store.mark_snapshot_deleted(id).await?.as_slice()).await
    }

    /// A snapshot may have to outlive the sandboxes that came from it, so removals are tried again.
    pub(crate) async fn remove_deleted(self: Arc<Self>) -> Result<()> {
        self.remove(&self.store.deleted_snapshots(now()).await?).await
    }

    /// What cannot be removed yet keeps its row.
    async fn remove(&self, deleted: &[Snapshot]) -> Result<()> {
        let stored =
            Vec::from_iter(deleted.iter().filter(|it| it.stored.is_some()).map(|it| &it.id));
        let uses = if stored.is_empty() {
            <_>::default()
        } else {
            self.store.snapshot_uses(&stored).await?
        };
        for snapshot in deleted {
            let is_in_use = uses.get(snapshot.id.as_str()).is_some_and(|it| it.is_in_use);
            match (
                self.remove_own_copy(snapshot).await,
                self.remove_stored(snapshot, is_in_use).await,
            ) {
                (Ok(true), Ok(true)) => self.store.forget_snapshot(&snapshot.id).await?,
                outcome => {
                    tracing::debug!(snapshot = %snapshot.id, ?outcome, "it cannot be removed yet")
                }
            }
        }
        Ok(())
    }

    /// Returns whether the backend's copy is gone for certain.
    async fn remove_own_copy(&self, snapshot: &Snapshot) -> Result<bool> {
        if snapshot.is_only_stored() {
            return Ok(true);
        }
        let was_cut_short = snapshot.node.is_none() && snapshot.handle == snapshot.id.as_str();
        if let Some(sandbox) = snapshot.sandbox.as_ref().filter(|_| was_cut_short) {
            self.machines.record_stale_until(sandbox).await?;
        }
        self.backends.of_snapshot(snapshot)?.driver.delete_snapshot(&snapshot.handle).await?;
        Ok(!was_cut_short || now() >= snapshot.created_at + LATEST_FINISH)
    }

    /// An image stays while it is in use, because a pod pulls it again when it resumes on another
    /// node, and a snapshot of the pod builds on it.
    async fn remove_stored(&self, snapshot: &Snapshot, is_in_use: bool) -> Result<bool> {
        let Some(stored) = snapshot.stored.as_ref().filter(|_| !is_in_use) else {
            return Ok(!is_in_use);
        };
        self.backends.require_own(snapshot.created_at)?;
        self.stored.delete(stored).await?;
        if !stored.is_only_copy {
            // The row may stay for long, if the backend's copy is on another gateway's machine.
            self.store.rewrite_snapshot(&Snapshot { stored: None, ..snapshot.clone() }).await?;
        }
        Ok(true)
    }
}

pub(super) fn expired() -> Error {
    BackendError::retryable("the snapshot expired or was removed before it was recorded").into()
}
