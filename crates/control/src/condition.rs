//! How each backend has been doing, as this replica sees it.
//!
//! A backend that keeps failing is rested: starts that can go elsewhere do, until it answers a probe.

use std::{sync::Arc, time::Duration};

use sandgate_backends::{BackendError, ErrorKind, Machine};
use sandgate_model::SandboxId;
use tokio::time::{Instant, timeout};

use crate::{Result, Site};

/// One fault may be that start's own, such as its registry's.
const FAULTS_BEFORE_REST: u32 = 3;
const FIRST_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(30);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_EVERY: Duration = Duration::from_secs(10);
/// How long a measured start time says anything.
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Condition {
    /// Both count since the last start that worked.
    faults: u32,
    rests: u32,
    resting: Option<String>,
    next_probe: Option<Instant>,
    start_time: Option<(Duration, Instant)>,
}

impl Condition {
    fn started(&mut self, took: Duration) {
        let average = self.start_time().map_or(took, |before| (before * 3 + took) / 4);
        (self.faults, self.rests, self.start_time) = (0, 0, Some((average, Instant::now())));
    }

    fn failed(&mut self, error: &BackendError) {
        if matches!(error.kind, ErrorKind::Retryable | ErrorKind::Undetermined)
            && self.resting.is_none()
        {
            self.faults += 1;
            if self.faults >= FAULTS_BEFORE_REST {
                let rest = FIRST_REST.saturating_mul(2u32.saturating_pow(self.rests));
                self.next_probe = Some(Instant::now() + rest.min(LONGEST_REST));
                // The fault's own words are for that start's owner.
                self.resting = Some("starts on it keep failing".to_owned());
                self.rests += 1;
            }
        }
    }

    fn probed(&mut self, fault: Option<String>) {
        let pause = if fault.is_some() { FIRST_REST } else { PROBE_EVERY };
        (self.resting, self.next_probe) = (fault, Some(Instant::now() + pause));
    }

    fn probe_is_due(&self) -> bool {
        self.next_probe.is_none_or(|at| at <= Instant::now())
    }

    fn start_time(&self) -> Option<Duration> {
        self.start_time.filter(|(_, at)| at.elapsed() < MEMORY).map(|(average, _)| average)
    }
}

impl Site {
    /// Why it is being rested, if it is.
    pub fn resting(&self) -> Option<String> {
        self.condition.lock().resting.clone()
    }

    /// A moving average of its recent cold starts.
    pub fn start_time(&self) -> Option<Duration> {
        self.condition.lock().start_time()
    }

    pub(crate) fn observe_start(&self, outcome: std::result::Result<Duration, &BackendError>) {
        match outcome {
            Ok(took) => self.condition.lock().started(took),
            Err(error) => self.condition.lock().failed(error),
        }
    }

    /// Asks after a machine that does not exist, which costs nothing and needs a current answer.
    pub(crate) async fn probe(self: Arc<Self>) -> Result<()> {
        if !self.condition.lock().probe_is_due() {
            return Ok(());
        }
        let nothing = Machine { sandbox: SandboxId::random(), handle: None };
        let fault = match timeout(PROBE_TIMEOUT, self.backend.inspect(&nothing)).await {
            Ok(answer) => answer.err().map(|error| error.message),
            Err(_) => Some("it does not answer".to_owned()),
        };
        let mut condition = self.condition.lock();
        // Failing starts may have begun a rest meanwhile.
        if condition.probe_is_due() {
            match (&condition.resting, &fault) {
                (None, Some(cause)) => tracing::warn!(backend = self.name, cause, "resting"),
                (Some(_), None) => tracing::info!(backend = self.name, "in use again"),
                _ => {}
            }
            condition.probed(fault);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn rests_grow_until_a_start_works_and_a_lack_of_room_brings_none() {
        let (mut condition, fault) = (Condition::default(), BackendError::retryable("500"));
        (0..10).for_each(|_| condition.failed(&BackendError::no_capacity("429")));
        (1..FAULTS_BEFORE_REST).for_each(|_| condition.failed(&fault));
        assert!(condition.resting.is_none());

        for seconds in [2, 4, 8, 16, 30, 30] {
            // A burst of failures is one rest.
            (0..20).for_each(|_| condition.failed(&fault));
            advance(Duration::from_secs(seconds - 1)).await;
            assert!(condition.resting.is_some() && !condition.probe_is_due());
            advance(Duration::from_secs(1)).await;
            assert!(condition.probe_is_due());
            condition.probed(None);
        }

        condition.started(Duration::from_secs(1));
        condition.failed(&fault);
        assert!(condition.resting.is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn start_times_are_averaged_and_then_forgotten() {
        let mut condition = Condition::default();
        condition.started(Duration::from_secs(1));
        condition.started(Duration::from_secs(5));
        assert_eq!(condition.start_time(), Some(Duration::from_secs(2)));
        advance(MEMORY).await;
        assert_eq!(condition.start_time(), None);
    }
}
