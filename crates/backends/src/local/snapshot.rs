//! Takes a snapshot in passes, so that the sandbox runs during most of the copy.
//!
//! Each pass begins with the sandbox frozen, which lets writes that have begun come to their end. If the
//! pass ends within its time, the copy is exact. Otherwise the sandbox runs on while the pass goes on, and
//! the next pass copies only what has changed.

use std::{io, process::Stdio, sync::Arc, time::Duration};

use sandgate_archive::PassStart;
use sandgate_jail::{Processes, Task, entry};
use sandgate_model::SnapshotId;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Child,
    time::timeout,
};

use super::{
    blocking::blocking,
    error::cannot,
    jail::stdout_or_error,
    runtime::Runtime,
    sandbox::{Marker, Sandbox, eviction_cause},
    storage::{Draft, share_pins},
};
use crate::{BackendError, error::Result};

/// How long the sandbox stays frozen in each pass. Most sandboxes have changed so little that the first
/// is enough.
const FROZEN_FOR: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_millis(400), Duration::MAX];

impl Runtime {
    pub(super) async fn snapshot(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        id: SnapshotId,
    ) -> Result<()> {
        let snapshot_lock = self.snapshot_locks.lock(id.clone()).await;
        self.run_exclusive(sandbox, async move |this, sandbox| {
            let _snapshot_lock = snapshot_lock;
            let taken = this.save_changes(&sandbox, &id).await;
            // An eviction does not take the sandbox's lock, so it may have removed files before
            // they were copied.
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

    async fn save_changes(&self, sandbox: &Sandbox, id: &SnapshotId) -> io::Result<()> {
        if self.storage.snapshot(id).try_exists()? {
            return Ok(());
        }
        let mut root = sandbox.record()?.root;
        root.pristine = false;
        let draft = self.storage.draft_snapshot(id, Some(&root))?;
        let saved = async {
            share_pins(&sandbox.pins(), &draft.pins())?;
            draft.set_size(self.copy(sandbox, &draft).await?)?;
            self.storage.publish(&draft, root, id)
        };
        let saved = saved.await;
        self.storage.discard_draft(draft).and(saved)
    }

    /// Returns the size of the copy.
    async fn copy(&self, sandbox: &Sandbox, draft: &Draft) -> io::Result<u64> {
        let task =
            Task::Copy { from: sandbox.folder.join(entry::CHANGES), to: draft.files.clone() };
        let mut command = self.jail.command(&self.storage.folder, task)?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut helper = command.kill_on_drop(true).spawn()?;
        let copied = self.run_passes(sandbox, &mut helper).await;
        // If the helper has failed, it has the real cause.
        let size = stdout_or_error(helper.wait_with_output().await?)?;
        copied.and_then(|()| Ok(serde_json::from_slice(&size)?))
    }

    async fn run_passes(&self, sandbox: &Sandbox, helper: &mut Child) -> io::Result<()> {
        if sandbox.has_marker(Marker::Paused) {
            begin_pass(sandbox, helper).await?;
            return await_pass(helper).await;
        }
        for limit in FROZEN_FOR {
            self.freeze(sandbox, Marker::FrozenForSnapshot).await?;
            let frozen = async {
                begin_pass(sandbox, helper).await?;
                timeout(limit, await_pass(helper)).await.ok().transpose()
            };
            let frozen = frozen.await;
            self.thaw(sandbox, Marker::FrozenForSnapshot).await?;
            if frozen?.is_some() {
                break;
            }
            await_pass(helper).await?;
        }
        Ok(())
    }
}

async fn begin_pass(sandbox: &Sandbox, helper: &mut Child) -> io::Result<()> {
    let processes = sandbox.init()?.map(|init| Processes::of(init.pid));
    let start =
        blocking(move || Ok(PassStart::now(processes.into_iter().flat_map(Processes::iter))));
    let line = serde_json::to_string(&start.await?)? + "\n";
    helper.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(line.as_bytes()).await
}

async fn await_pass(helper: &mut Child) -> io::Result<()> {
    helper.stdout.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.read_u8().await.map(drop)
}
