//! The schedule of everything that happens without a caller, and the shutdown.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_store::StoreError;
use tokio::time::{MissedTickBehavior, timeout};

use crate::{
    Result,
    auth::Keys,
    backends::{Backends, ConfiguredBackend},
    billing::{Budgets, Usage},
    images::{BuildCache, Snapshots, Templates},
    lifecycle::{DatabaseMonitor, NodeMonitor, PendingStarts, PoolKeeper, Reconciler},
    metering::Recorder,
    scheduler::Queue,
    tasks::Tasks,
};

/// A round of a job is abandoned after this long, or after ten of its periods if that is longer.
const LONGEST_ROUND: Duration = Duration::from_secs(30);
/// How long other gateways wait for this node after a clean shutdown, which is probably an upgrade.
const ANNOUNCED_ABSENCE: Duration = Duration::from_secs(600);
/// How long a gateway that is shutting down tries to write its last records.
const LAST_WRITE: Duration = Duration::from_secs(20);

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct BackgroundJobs {
    tasks: Tasks,
    keys: Arc<Keys>,
    backends: Arc<Backends>,
    recorder: Arc<Recorder>,
    queue: Arc<Queue>,
    database: Arc<DatabaseMonitor>,
    pending: Arc<PendingStarts>,
    reconciler: Arc<Reconciler>,
    nodes: Arc<NodeMonitor>,
    pool_keeper: Arc<PoolKeeper>,
    snapshots: Arc<Snapshots>,
    templates: Arc<Templates>,
    build_cache: Arc<BuildCache>,
    budgets: Arc<Budgets>,
    usage: Arc<Usage>,
}

impl BackgroundJobs {
    /// The one job that a process needs to start a sandbox beside running gateways. It goes on during a
    /// shutdown, as the starts do.
    pub fn start_renewing_leases(&self) {
        tokio::spawn(self.pending.clone().renew_leases());
    }

    #[rustfmt::skip]
    pub fn start(self: &Arc<Self>) {
        let (millis, seconds) = (Duration::from_millis, Duration::from_secs);
        self.start_renewing_leases();
        self.every(millis(50), "advance the queue", &self.queue, Queue::advance);
        self.every(millis(250), "check sandboxes", &self.reconciler, Reconciler::check_due);
        self.every(millis(250), "fill pools", &self.pool_keeper, PoolKeeper::fill);
        self.every(millis(500), "enforce budgets", &self.budgets, Budgets::enforce);
        self.every(millis(500), "write operations", &self.recorder, |it| async move { it.flush().await });
        self.every(seconds(1), "link to pools", &self.pool_keeper, PoolKeeper::link);
        self.every(seconds(1), "read keys", self, |it| async move {
            it.keys.reload().await.map(|()| it.database.note_answer())
        });
        self.every(seconds(5), "send a heartbeat", &self.nodes, NodeMonitor::send_heartbeat);
        self.every(seconds(2), "look for lost nodes", &self.nodes, NodeMonitor::write_off_unreachable);
        self.every(seconds(15), "remove snapshots", &self.snapshots, Snapshots::remove_deleted);
        self.every(seconds(15), "trim the build cache", &self.build_cache, BuildCache::trim);
        self.every(seconds(60), "tidy templates", &self.templates, Templates::tidy);
        self.every(seconds(30), "trim pools", &self.pool_keeper, PoolKeeper::trim);
        self.every(seconds(60), "look for neglected sandboxes", &self.nodes, NodeMonitor::end_neglected);
        self.every(seconds(60), "forget ended sandboxes", &self.reconciler, Reconciler::forget_ended);
        self.every(seconds(60), "settle budgets", &self.budgets, Budgets::settle);
        self.every(seconds(60), "compact the ledger", &self.usage, Usage::compact);
        for backend in self.backends.all() {
            let reconciler = self.reconciler.clone();
            self.every(millis(500), "probe a backend", backend, ConfiguredBackend::probe);
            self.every(seconds(30), "sweep for orphans", backend, move |it| reconciler.clone().sweep(it));
        }
    }

    /// Gives work in progress this long to finish, then writes the last records. Sandboxes run on.
    pub async fn shut_down(&self, patience: Duration) -> Result<()> {
        let Tasks { tracker, stopping } = &self.tasks;
        stopping.cancel();
        tracker.close();
        let finish = async {
            if timeout(patience, tracker.wait()).await.is_err() {
                tracing::warn!(
                    tasks = tracker.len(),
                    "leaving unfinished work to the next gateway"
                );
            }
            timeout(LAST_WRITE, self.recorder.flush()).await.map_err(StoreError::from)?
        };
        tokio::join!(finish, self.nodes.put_heartbeat(ANNOUNCED_ABSENCE)).0
    }

    /// Logs a failure when it begins and when it ends, not at each round.
    fn every<P: Send + Sync + 'static, F: Future<Output = Result<()>> + Send>(
        &self,
        period: Duration,
        job: &'static str,
        part: &Arc<P>,
        work: impl Fn(Arc<P>) -> F + Send + 'static,
    ) {
        let part = part.clone();
        tokio::spawn(self.tasks.stopping.clone().run_until_cancelled_owned(async move {
            let mut ticks = tokio::time::interval(period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            let mut failing = false;
            loop {
                ticks.tick().await;
                let round = timeout(LONGEST_ROUND.max(10 * period), work(part.clone())).await;
                let failed = !matches!(round, Ok(Ok(())));
                match (failing, failed) {
                    (false, true) => tracing::warn!(job, ?round, "a background job is failing"),
                    (true, false) => tracing::info!(job, "a background job works again"),
                    _ => {}
                }
                failing = failed;
            }
        }));
    }
}
