//! Snapshots and forks.
//!
//! A snapshot's row is written before the backend is asked, with an expiry that its gateway keeps renewing.
//! If that gateway dies, the row expires and any replica deletes what the backend made.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_backends::BackendError;
use sandgate_link::calls::Env;
use sandgate_model::{
    Keeps, Sandbox, SandboxId, Snapshot, SnapshotId, Tags, Terms, lifecycle::LEASE,
};
use sandgate_store::Store;

use crate::{
    Result,
    auth::Caller,
    backends::{Backends, machine_of},
    lifecycle::{Machines, Records, Starts, check_group_size},
    metering::Recorder,
    now,
    scheduler::{Kept, Origin, Quotas, StartRequest, find_snapshot},
    settings::Settings,
    tasks::Tasks,
};

/// A fork's snapshot is kept for its copies' start-up timeout, and this long for their admission.
const FORK_MARGIN: Duration = Duration::from_secs(60);
/// A remote backend may finish a snapshot this long after the gateway that asked for it has died.
const LATEST_FINISH: Duration = Duration::from_secs(600);

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Snapshots {
    store: Store,
    backends: Arc<Backends>,
    records: Arc<Records>,
    machines: Arc<Machines>,
    quotas: Arc<Quotas>,
    starts: Arc<Starts>,
    recorder: Arc<Recorder>,
    settings: Arc<Settings>,
    tasks: Tasks,
}

/// How a fork's copies differ from their original. They inherit its files, size, variables, tags and terms.
#[derive(Default)]
pub struct Fork {
    pub count: u32,
    /// These replace the original's tags of the same names.
    pub tags: Tags,
    /// The copies' deadline. The original's is not inherited.
    pub run_for: Option<Duration>,
    pub idempotency_key: Option<String>,
}

impl Snapshots {
    /// Refuses a backend whose snapshots keep less than `least`.
    pub async fn take(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        least: Keeps,
    ) -> Result<Snapshot> {
        let sandbox = self.records.running_or_paused(caller, id).await?;
        let backend = self.backends.of(&sandbox)?;
        let keeps_enough = backend.capabilities.snapshot.is_none_or(|keeps| keeps >= least);
        backend.require(keeps_enough, "save processes in a snapshot")?;
        let take = |this: Arc<Self>| async move {
            let timer = this.recorder.timer(&sandbox, "snapshot");
            let taken = async {
                let _claim = this.quotas.claim(sandbox.owner.as_deref(), Kept::Snapshots).await?;
                Ok(this.make(&sandbox, None).await?.0)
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
        self.backends.of_snapshot(&snapshot)?;
        self.tasks.detach(self, |this| async move { this.discard(&snapshot).await }).await
    }

    /// Starts `count` copies. If one fails, all are stopped.
    pub async fn fork(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        fork: Fork,
    ) -> Result<Vec<Sandbox>> {
        check_group_size(fork.count)?;
        let (original, caller) =
            (self.records.running_or_paused(caller, id).await?, caller.clone());
        let copy = |this: Arc<Self>| async move {
            let timer = this.recorder.timer(&original, "fork");
            let snapshot_timer = this.recorder.timer(&original, "snapshot");
            let forked = async {
                let needed_for = this.settings.startup_timeout_s.0 + FORK_MARGIN;
                let (snapshot, env) =
                    snapshot_timer.finish(this.make(&original, Some(needed_for)).await)?;
                let request = StartRequest {
                    origin: Origin::Snapshot(snapshot.id.clone()),
                    copy_of: Some(original.id),
                    idempotency_key: fork.idempotency_key,
                    idle_timeout: fork.run_for,
                    terms: Terms { run_for: fork.run_for, ..original.terms },
                    tags: fork.tags.over(original.tags),
                    env,
                    ..StartRequest::default()
                };
                let copies = this.starts.start_group(&caller, request, fork.count).await;
                this.discard(&snapshot).await.ok();
                copies
            };
            timer.finish(forked.await)
        };
        self.tasks.detach(self, copy).await
    }

    /// A snapshot that is only `needed_for` a time is in no list, and expires afterwards. Also returns the
    /// sandbox's variables, if its agent gave them.
    pub(super) async fn make(
        &self,
        sandbox: &Sandbox,
        needed_for: Option<Duration>,
    ) -> Result<(Snapshot, Env)> {
        let backend = self.backends.of(sandbox)?;
        backend.require(backend.capabilities.snapshot.is_some(), "take a snapshot")?;
        let keeps = backend.capabilities.snapshot.unwrap_or(Keeps::Workspace);
        let id = SnapshotId::random();
        let mut snapshot = Snapshot::of(sandbox, id.clone(), keeps, now());
        self.store.insert_snapshot(&snapshot, now() + 2 * LEASE).await?;

        let make = async {
            let exclusive = self.machines.lock(&sandbox.id).await;
            let env = self.machines.save_variables(sandbox).await.unwrap_or_default();
            let handle = backend.driver.snapshot(&machine_of(sandbox), &id).await?;
            drop(exclusive);
            self.machines.record_stale_until(&sandbox.id).await?;
            snapshot.handle = handle;
            if needed_for.is_none() {
                backend.driver.flush_snapshot(&snapshot.handle).await?;
            }
            match self.store.update_snapshot(&snapshot, needed_for.map(|time| now() + time)).await?
            {
                true => Ok(env),
                false => {
                    Err(BackendError::retryable("the snapshot expired before it was recorded")
                        .into())
                }
            }
        };
        let renew = async {
            loop {
                tokio::time::sleep(LEASE / 4).await;
                self.store.extend_snapshot(&id, now() + 2 * LEASE).await.ok();
            }
        };
        let made = tokio::select! { made = make => made, never = renew => never };
        if made.is_err() {
            self.discard(&snapshot).await.ok();
        }
        made.map(|env| (snapshot, env))
    }

    /// If this fails for a temporary snapshot, the snapshot is left to expire.
    pub(super) async fn discard(&self, snapshot: &Snapshot) -> Result<()> {
        self.store.mark_snapshot_deleted(&snapshot.id).await?;
        self.try_to_remove(snapshot).await;
        Ok(())
    }

    /// E2B keeps a snapshot for as long as a sandbox that came from it lives, so removals are tried again.
    pub(crate) async fn remove_deleted(self: Arc<Self>) -> Result<()> {
        for snapshot in self.store.deleted_snapshots(now()).await? {
            self.try_to_remove(&snapshot).await;
        }
        Ok(())
    }

    async fn try_to_remove(&self, snapshot: &Snapshot) {
        let removed = async {
            let was_cut_short = snapshot.node.is_none() && snapshot.handle == snapshot.id.as_str();
            if was_cut_short {
                self.machines.record_stale_until(&snapshot.sandbox).await?;
            }
            self.backends.of_snapshot(snapshot)?.driver.delete_snapshot(&snapshot.handle).await?;
            let may_still_appear = was_cut_short && now() < snapshot.created_at + LATEST_FINISH;
            if !may_still_appear {
                self.store.forget_snapshot(&snapshot.id).await?;
            }
            Result::Ok(())
        };
        if let Err(error) = removed.await {
            tracing::debug!(snapshot = %snapshot.id, ?error, "it cannot be removed yet");
        }
    }
}
