//! Serving running sandboxes while the database, or the room in a sandbox, is away.

use std::{sync::Arc, time::Duration};

use backon::Retryable;
use parking_lot::Mutex;
use sandgate_link::{RefusalKind, calls::Outcome};
use sandgate_model::{Sandbox, SandboxId};
use tokio::time::{Instant, timeout};

use crate::{Caller, Control, Error, Handle, Result, SessionCommand, retry, upkeep::LEASE};

/// How long the database may be silent before what this replica remembers is used in its place.
const PATIENCE: Duration = Duration::from_secs(2);

/// How the database has been answering the read of the keys, which comes every second.
pub(crate) struct Pulse(Mutex<Beats>);

struct Beats {
    latest: Instant,
    /// When the last silence ended that was long enough for leases to lapse.
    back_at: Option<Instant>,
}

impl Pulse {
    pub(crate) fn new() -> Self {
        Self(Beats { latest: Instant::now(), back_at: None }.into())
    }

    pub(crate) fn beat(&self) {
        let mut beats = self.0.lock();
        if beats.latest.elapsed() > LEASE / 2 {
            beats.back_at = Some(Instant::now());
        }
        beats.latest = Instant::now();
    }

    /// Whether a lease may have lapsed only because its holder could not reach the database either.
    pub(crate) fn excuses_leases(&self) -> bool {
        let beats = self.0.lock();
        beats.latest.elapsed() > LEASE / 2
            || beats.back_at.is_some_and(|at| at.elapsed() < LEASE / 2)
    }

    fn is_missing(&self) -> bool {
        self.0.lock().latest.elapsed() > 2 * PATIENCE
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
        let delays = retry::delays(Duration::from_millis(50), Duration::from_secs(1));
        let patience = self.settings.outage_timeout_s.0;
        attempt.retry(delays).when(|error| passing(error) && began.elapsed() < patience).await
    }
}

impl Handle {
    /// Waits while the sandbox or its machine is at a limit. The command must do no harm if it runs twice.
    pub async fn run_in_session_patiently(&self, command: SessionCommand) -> Result<Outcome> {
        use RefusalKind::{Exhausted, LimitReached, MachineShortage};
        let passing = |error: &Error| match error {
            Error::Refused(refusal) => {
                matches!(refusal.kind, LimitReached | Exhausted | MachineShortage)
            }
            other => matches!(other, Error::Store(_)),
        };
        self.control.wait_out(passing, || self.run_in_session(command.clone())).await
    }
}
