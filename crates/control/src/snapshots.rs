//! Copies of a sandbox: snapshots and forks.

use std::{sync::Arc, time::Duration};

use sandgate_model::{Keeps, Sandbox, SandboxId, Snapshot, SnapshotId, State};

use crate::{
    Caller, Control, Error, Origin, Result, StartRequest, now, quotas::Kept, site::machine_of,
    start::check_group_size,
};

/// A fork's snapshot is kept for its copies' start-up timeout, and this long for their admission.
const FORK_MARGIN: Duration = Duration::from_secs(60);

impl Control {
    pub async fn snapshot(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Snapshot> {
        self.take_snapshot(self.with_machine(caller, id).await?, None).await
    }

    /// One that is `needed_for` a time only is in no list, and upkeep removes it afterwards.
    async fn take_snapshot(
        self: &Arc<Self>,
        sandbox: Sandbox,
        needed_for: Option<Duration>,
    ) -> Result<Snapshot> {
        let site = self.site_of(&sandbox)?.clone();
        let keeps =
            site.capabilities.snapshot.ok_or_else(|| site.unsupported("take a snapshot"))?;
        self.detached(|control| async move {
            let timer = control.recorder.timer(&sandbox, "snapshot");
            let _exclusive = control.machine_locks.lock(sandbox.id.clone()).await;
            let taken = async {
                let _claim = match needed_for {
                    None => Some(control.claim(sandbox.owner.as_deref(), Kept::Snapshots).await?),
                    Some(_) => None,
                };
                let id = SnapshotId::random();
                let handle = site.backend.snapshot(&machine_of(&sandbox), &id).await?;
                let Sandbox { id: sandbox, owner, image, spec, placement, .. } = sandbox;
                let (backend, node, created_at) = (placement.backend, placement.node, now());
                let snapshot = Snapshot {
                    id,
                    owner,
                    sandbox,
                    image,
                    spec,
                    backend,
                    node,
                    handle,
                    keeps,
                    created_at,
                };
                let expires_at = needed_for.map(|time| created_at + time);
                let record = async {
                    if expires_at.is_none() {
                        site.backend.flush_snapshot(&snapshot.handle).await?;
                    }
                    Result::Ok(control.store.insert_snapshot(&snapshot, expires_at).await?)
                };
                if let Err(error) = record.await {
                    site.backend.delete_snapshot(&snapshot.handle).await?;
                    return Err(error);
                }
                Ok(snapshot)
            };
            timer.finish(taken.await)
        })
        .await
    }

    pub fn check_snapshot_keeps_processes(&self, sandbox: &Sandbox) -> Result<()> {
        let site = self.site(&sandbox.placement.backend)?;
        let enough = site.capabilities.snapshot >= Some(Keeps::Processes);
        enough.then_some(()).ok_or_else(|| site.unsupported("save processes in a snapshot"))
    }

    pub async fn snapshots(&self, caller: &Caller) -> Result<Vec<Snapshot>> {
        Ok(self.store.snapshots(caller.scope()).await?)
    }

    pub async fn find_snapshot(&self, caller: &Caller, id: &SnapshotId) -> Result<Snapshot> {
        let snapshot = self.store.snapshot(id).await?;
        let visible = snapshot.filter(|snapshot| caller.sees(snapshot.owner.as_deref()));
        visible.ok_or_else(|| Error::not_found("snapshot", id))
    }

    /// Sandboxes that were started from it are unharmed.
    pub async fn delete_snapshot(self: &Arc<Self>, caller: &Caller, id: &SnapshotId) -> Result<()> {
        let snapshot = self.find_snapshot(caller, id).await?;
        self.holder(&snapshot.backend, snapshot.node.as_deref())?;
        self.detached(|control| async move {
            control.store.mark_snapshot_deleted(&snapshot.id).await?;
            control.remove_snapshot(&snapshot).await;
            Ok(())
        })
        .await
    }

    /// E2B keeps a snapshot for as long as a sandbox that came from it lives, so upkeep tries again.
    pub(crate) async fn remove_deleted_snapshots(self: Arc<Self>) -> Result<()> {
        for snapshot in self.store.deleted_snapshots(now()).await? {
            self.remove_snapshot(&snapshot).await;
        }
        Ok(())
    }

    async fn remove_snapshot(&self, snapshot: &Snapshot) {
        let removed = async {
            let site = self.holder(&snapshot.backend, snapshot.node.as_deref())?;
            site.backend.delete_snapshot(&snapshot.handle).await?;
            Result::Ok(self.store.forget_snapshot(&snapshot.id).await?)
        };
        if let Err(error) = removed.await {
            tracing::debug!(snapshot = %snapshot.id, ?error, "it cannot be removed yet");
        }
    }

    /// Makes `count` running copies, or none. They have the original's tags, under those of `changes`.
    pub async fn fork(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        count: u32,
        mut changes: StartRequest,
    ) -> Result<Vec<Sandbox>> {
        check_group_size(count)?;
        let original = self.with_machine(caller, id).await?;
        let (tags, inherited) = (&mut changes.tags, original.tags.clone());
        tags.user = tags.user.take().or(inherited.user);
        tags.experiment = tags.experiment.take().or(inherited.experiment);
        tags.namespace = tags.namespace.take().or(inherited.namespace);
        tags.labels =
            inherited.labels.into_iter().chain(std::mem::take(&mut tags.labels)).collect();
        let caller = caller.clone();
        self.detached(|control| async move {
            let timer = control.recorder.timer(&original, "fork");
            let forked = async {
                let timeout =
                    changes.startup_timeout.unwrap_or(control.settings.startup_timeout_s.0);
                let needed_for = Some(timeout + FORK_MARGIN);
                let snapshot = control.take_snapshot(original.clone(), needed_for).await?.id;
                let (origin, copy_of) = (Origin::Snapshot(snapshot.clone()), Some(original.id));
                let request = StartRequest { origin, copy_of, ..changes };
                let copies = control.start_group(&caller, request, count).await;
                if let Err(error) = control.delete_snapshot(&caller, &snapshot).await {
                    tracing::warn!(%snapshot, ?error, "a fork's snapshot is left to expire");
                }
                copies
            };
            timer.finish(forked.await)
        })
        .await
    }

    pub(crate) async fn with_machine(&self, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.settled(caller, id, None).await?;
        match sandbox.state {
            State::Running | State::Paused => Ok(sandbox),
            _ => Err(Error::wrong_state(&sandbox)),
        }
    }
}
