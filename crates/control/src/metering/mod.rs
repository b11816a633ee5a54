//! Times every call, and writes the records in batches, off the calls' path.

mod metrics;

use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use derive_new::new;
use parking_lot::Mutex;
use sandgate_model::{Sandbox, SandboxId};
use sandgate_store::{Batch, Operation, Series, Store};
use tokio::time::Instant;

pub use self::metrics::Metrics;
use crate::{Result, now};

tokio::task_local! {
    static IN_SANDBOXES: Cell<Duration>;
}

/// Runs `work`, and also says how long it waited for the replies of sandboxes' agents.
pub async fn time_in_sandboxes<T>(work: impl Future<Output = T>) -> (T, Duration) {
    IN_SANDBOXES.scope(Cell::default(), async { (work.await, IN_SANDBOXES.with(Cell::get)) }).await
}

pub(crate) fn waited_for_sandbox(time: Duration) {
    IN_SANDBOXES.try_with(|total| total.set(total.get() + time)).ok();
}

#[derive(new)]
pub(crate) struct Recorder {
    store: Store,
    metrics: Arc<Metrics>,
    #[new(default)]
    filling: Mutex<Batch>,
    /// A batch that may or may not have been committed, and so must be sent again as it is.
    #[new(default)]
    unconfirmed: tokio::sync::Mutex<Batch>,
}

/// Records one call when it is dropped: as `cancelled`, unless an outcome was set.
pub(crate) struct Timer {
    recorder: Arc<Recorder>,
    started: Instant,
    bytes: ByteCount,
    operation: Operation,
}

#[derive(Clone, Default)]
pub(crate) struct ByteCount(Arc<AtomicU64>);

impl ByteCount {
    pub(crate) fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Ordering::Relaxed);
    }
}

impl Recorder {
    pub(crate) fn timer(self: &Arc<Self>, sandbox: &Sandbox, kind: &'static str) -> Timer {
        self.timer_in(Arc::new(sandbox.into()), &sandbox.id, kind)
    }

    pub(crate) fn timer_in(
        self: &Arc<Self>,
        series: Arc<Series>,
        id: &SandboxId,
        kind: &'static str,
    ) -> Timer {
        let operation = Operation {
            at: jiff::Timestamp::now(),
            sandbox: id.clone(),
            series,
            kind,
            error: Some("cancelled"),
            duration: Duration::ZERO,
            bytes: 0,
        };
        Timer {
            recorder: self.clone(),
            started: Instant::now(),
            bytes: ByteCount::default(),
            operation,
        }
    }

    /// Writes all that was recorded before this call.
    pub(crate) async fn flush(&self) -> Result<()> {
        let mut batch = self.unconfirmed.lock().await;
        let write = async |batch: &mut Batch| -> Result<()> {
            if !batch.is_empty() {
                self.store.write_operations(batch, now()).await?;
                *batch = Batch::default();
            }
            Ok(())
        };
        write(&mut batch).await?;
        std::mem::swap(&mut *batch, &mut self.filling.lock());
        write(&mut batch).await
    }
}

impl Timer {
    pub(crate) fn bytes(&self) -> &ByteCount {
        &self.bytes
    }

    pub(crate) fn succeed(&mut self) {
        self.operation.error = None;
    }

    pub(crate) fn fail(&mut self, cause: &'static str) {
        self.operation.error = Some(cause);
    }

    pub(crate) fn observe<T>(&mut self, result: &Result<T>) {
        match result {
            Ok(_) => self.succeed(),
            Err(error) => self.fail(error.code()),
        }
    }

    pub(crate) fn finish<T>(mut self, result: Result<T>) -> Result<T> {
        self.observe(&result);
        result
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let (duration, bytes) = (self.started.elapsed(), self.bytes.0.load(Ordering::Relaxed));
        let operation = Operation { duration, bytes, ..self.operation.clone() };
        self.recorder.metrics.observe(&operation);
        self.recorder.filling.lock().add(operation);
    }
}
