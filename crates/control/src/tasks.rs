//! Work that outlives the call that began it, and that a shutdown waits for.

use std::sync::Arc;

use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

use crate::Result;

#[derive(Clone, Default)]
pub(crate) struct Tasks {
    pub(crate) tracker: TaskTracker,
    /// Fires when the gateway begins to shut down.
    pub(crate) stopping: CancellationToken,
}

impl Tasks {
    /// Runs `work` on `part` to its end, even if the returned future is dropped.
    pub(crate) async fn detach<P, T, F>(
        &self,
        part: &Arc<P>,
        work: impl FnOnce(Arc<P>) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.tracker.spawn(work(part.clone()).in_current_span()).await?
    }

    pub(crate) fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.tracker.spawn(work.in_current_span());
    }
}
