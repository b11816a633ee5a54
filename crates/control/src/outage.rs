//! Serving running sandboxes while the database, or the room in a sandbox, is away.

use std::{sync::Arc, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use parking_lot::Mutex;
use sandgate_link::{RefusalKind, calls::Outcome};
use sandgate_model::{Sandbox, SandboxId};
use tokio::time::{Instant, timeout};

use crate::{Caller, Control, Error, Handle, Result, SessionCommand};

/// How long the database may be silent before what this replica remembers is used in its place.
const PATIENCE: Duration = Duration::from_secs(2);

/// When the database last answered the read of the keys, which comes every second.
pub(crate) struct Pulse(Mutex<Instant>);

impl Pulse {
    pub(crate) fn new() -> Self {
        Self(Instant::now().into())
    }

    pub(crate) fn beat(&self) {
        *self.0.lock() = Instant::now();
    }

    fn is_missing(&self) -> bool {
        self.0.lock().elapsed() > 2 * PATIENCE
    }
}

impl Control {
    /// The row of a sandbox that this replica is linked to, unless the database fails or hangs.
    pub(crate) async fn load_promptly(&self, id: &SandboxId) -> Option<Sandbox> {
        if self.pulse.is_missing() {
            return None;
        }
        timeout(PATIENCE, self.load(id)).await.ok()?.ok()
    }

    /// As [`Control::handle`], but a replica that has yet to read the row waits for the database.
    pub async fn handle_patiently(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
    ) -> Result<Handle> {
        let passing = |error: &Error| matches!(error, Error::Store(_));
        self.wait_out(passing, || self.handle(caller, id)).await
    }

    async fn wait_out<T, F: Future<Output = Result<T>>>(
        &self,
        passing: fn(&Error) -> bool,
        attempt: impl FnMut() -> F,
    ) -> Result<T> {
        let began = Instant::now();
        let delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_delay(Duration::from_secs(1))
            .without_max_times()
            .with_jitter();
        let patience = self.settings.outage_timeout_s.0;
        attempt.retry(delays).when(|error| passing(error) && began.elapsed() < patience).await
    }
}

impl Handle {
    /// Waits while the sandbox is at a limit of its own. Such a refusal means that nothing ran.
    pub async fn run_in_session_patiently(&self, command: SessionCommand) -> Result<Outcome> {
        let passing = |error: &Error| match error {
            Error::Refused(refusal) => refusal.kind == RefusalKind::LimitReached,
            other => matches!(other, Error::Store(_)),
        };
        self.control.wait_out(passing, || self.run_in_session(command.clone())).await
    }
}
