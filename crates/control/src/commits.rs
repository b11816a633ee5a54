//! Pushing a sandbox's files to a registry. The outcome is stored, since a push can outlast its caller.

use std::{sync::Arc, time::Duration};

use sandgate_model::{Image, SandboxId, SnapshotId, check_text};

use crate::{BackendError, Caller, Commit, Control, Error, Result, now, site::machine_of};

const TIME_LIMIT: Duration = Duration::from_secs(3600);
const TOO_LATE: &str = "the push did not finish within an hour";

impl Control {
    /// Returns once the push has ended. If the backend failed it, the [`Commit`] says why.
    pub async fn commit(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        target: Image,
    ) -> Result<Commit> {
        check_text("image", &target.reference)?;
        let target = caller.vouch_for(target);
        let sandbox = self.with_machine(caller, id).await?;
        let site = self.site_of(&sandbox)?.clone();
        if !site.capabilities.commit {
            return Err(site.unsupported("commit a sandbox to an image"));
        }
        self.detached(|control| async move {
            let timer = control.recorder.timer(&sandbox, "commit");
            let _exclusive = control.machine_locks.lock(sandbox.id.clone()).await;
            let mut commit = Commit {
                sandbox: sandbox.id.clone(),
                image: target.reference.clone(),
                started_at: now(),
                ended_at: None,
                error: None,
            };
            control.store.put_commit(&commit).await?;

            let machine = machine_of(&sandbox);
            let push = async {
                let snapshot = site.backend.snapshot(&machine, &SnapshotId::random()).await?;
                let pushed = site.backend.commit(&snapshot, &target).await;
                pushed.and(site.backend.delete_snapshot(&snapshot).await)
            };
            let pushed = tokio::time::timeout(TIME_LIMIT, push);
            let pushed = pushed.await.unwrap_or_else(|_| Err(BackendError::undetermined(TOO_LATE)));
            let pushed = timer.finish(pushed.map_err(Error::from));
            commit.ended_at = Some(now());
            commit.error = pushed.err().map(|error| error.to_string());
            control.store.put_commit(&commit).await?;
            Ok(commit)
        })
        .await
    }

    pub async fn last_commit(&self, caller: &Caller, id: &SandboxId) -> Result<Commit> {
        self.get(caller, id).await?;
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
