//! Pushing a sandbox's files to a registry. The outcome is stored, since a push can outlast its caller.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_backends::{BackendError, Progress};
use sandgate_model::{Image, Sandbox, SandboxId, check_text};
use sandgate_store::{Commit, Store};

use super::snapshots::Snapshots;
use crate::{
    Error, Result,
    auth::Caller,
    backends::Backends,
    lifecycle::Records,
    metering::Recorder,
    now,
    scheduler::{StoredImages, check_not_stored},
    tasks::Tasks,
};

const TIME_LIMIT: Duration = Duration::from_secs(3600);
const TOO_LATE: &str = "the push did not finish within an hour";

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Commits {
    store: Store,
    backends: Arc<Backends>,
    stored: Arc<StoredImages>,
    records: Arc<Records>,
    snapshots: Arc<Snapshots>,
    recorder: Arc<Recorder>,
    tasks: Tasks,
}

impl Commits {
    /// Returns once the push has ended. If the backend failed it, the [`Commit`] says why.
    pub async fn push(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        target: Image,
    ) -> Result<Commit> {
        check_text("image", &target.reference)?;
        check_not_stored(&target)?;
        let (target, sandbox) =
            (caller.vouch_for(target), self.records.running_or_paused(caller, id).await?);
        let backend = self.backends.of(&sandbox)?;
        backend.require_saving(backend.capabilities.commit, "commit a sandbox to an image")?;
        let push = |this: Arc<Self>| async move {
            let timer = this.recorder.timer(&sandbox, "commit");
            let (id, image) = (sandbox.id.clone(), target.reference.clone());
            let mut commit =
                Commit { sandbox: id, image, started_at: now(), ended_at: None, error: None };
            this.store.put_commit(&commit).await?;
            let pushed = timer.finish(this.push_snapshot(&sandbox, &target).await);
            (commit.ended_at, commit.error) =
                (Some(now()), pushed.err().map(|error| error.to_string()));
            this.store.put_commit(&commit).await?;
            Ok(commit)
        };
        self.tasks.detach(self, push).await
    }

    /// The push reads a snapshot, so the sandbox can be paused or stopped meanwhile.
    async fn push_snapshot(&self, sandbox: &Sandbox, target: &Image) -> Result<()> {
        let backend = self.backends.of(sandbox)?;
        let snapshot = self.snapshots.make(sandbox, TIME_LIMIT).await?.snapshot;
        let source = self.stored.source_on(backend, &snapshot, &Progress::default()).await?;
        let pushed = tokio::time::timeout(TIME_LIMIT, backend.driver.commit(&source, target)).await;
        self.snapshots.discard(&snapshot.id).await.ok();
        Ok(pushed.unwrap_or_else(|_| Err(BackendError::undetermined(TOO_LATE)))?)
    }

    pub async fn latest(&self, caller: &Caller, id: &SandboxId) -> Result<Commit> {
        self.records.get(caller, id).await?;
        let stored = self.store.last_commit(id).await?;
        let mut commit = stored.ok_or_else(|| Error::not_found("a commit of sandbox", id))?;
        // The gateway that was pushing has died.
        let deadline = commit.started_at + TIME_LIMIT;
        if commit.ended_at.is_none() && deadline < now() {
            (commit.ended_at, commit.error) = (Some(deadline), Some(TOO_LATE.into()));
        }
        Ok(commit)
    }
}
