//! Forks: copies of a sandbox, started from a snapshot that exists only for them.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_model::{Sandbox, SandboxId, Tags, Terms};

use super::snapshots::Snapshots;
use crate::{
    Result,
    auth::Caller,
    lifecycle::{Records, Starts, check_group_size},
    metering::Recorder,
    scheduler::{Origin, StartRequest},
    settings::Settings,
    tasks::Tasks,
};

/// The snapshot is kept for its copies' start-up timeout, and this long for their admission.
const ADMISSION_MARGIN: Duration = Duration::from_secs(60);

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Forks {
    records: Arc<Records>,
    snapshots: Arc<Snapshots>,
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

impl Forks {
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
                let needed_for = this.settings.startup_timeout_s.0 + ADMISSION_MARGIN;
                let made =
                    snapshot_timer.finish(this.snapshots.make(&original, needed_for).await)?;
                let request = StartRequest {
                    origin: Origin::Snapshot(made.snapshot.id.clone()),
                    copy_of: Some(original.id),
                    idempotency_key: fork.idempotency_key,
                    idle_timeout: fork.run_for,
                    terms: Terms { run_for: fork.run_for, ..original.terms },
                    tags: fork.tags.over(original.tags),
                    env: made.variables,
                    ..StartRequest::default()
                };
                let copies = this.starts.start_group(&caller, request, fork.count).await;
                this.snapshots.discard(&made.snapshot.id).await.ok();
                copies
            };
            timer.finish(forked.await)
        };
        self.tasks.detach(self, copy).await
    }
}
