//! One backend's circuit breaker, as this replica sees the backend.
//!
//! It opens when starts keep failing. Starts that can go elsewhere then do, until the backend answers a probe.

use std::time::Duration;

use sandgate_backends::{BackendError, ErrorKind};
use tokio::time::Instant;

/// A single fault may be that start's own, such as its registry's.
const FAULTS_TO_OPEN: u32 = 3;
const FIRST_COOLDOWN: Duration = Duration::from_secs(2);
const LONGEST_COOLDOWN: Duration = Duration::from_secs(30);
const PROBE_EVERY: Duration = Duration::from_secs(10);
/// How long a measured start time is used.
const START_TIME_EXPIRY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct CircuitBreaker {
    /// Both count since the last start that worked.
    faults: u32,
    openings: u32,
    pub(super) open_because: Option<String>,
    next_probe: Option<Instant>,
    start_time: Option<(Duration, Instant)>,
}

impl CircuitBreaker {
    pub(crate) fn started(&mut self, took: Duration) {
        let average = self.start_time().map_or(took, |before| (before * 3 + took) / 4);
        (self.faults, self.openings, self.start_time) = (0, 0, Some((average, Instant::now())));
    }

    pub(crate) fn failed(&mut self, error: &BackendError) {
        if matches!(error.kind, ErrorKind::Retryable | ErrorKind::Undetermined)
            && self.open_because.is_none()
        {
            self.faults += 1;
            if self.faults >= FAULTS_TO_OPEN {
                let cooldown = FIRST_COOLDOWN.saturating_mul(2u32.saturating_pow(self.openings));
                self.next_probe = Some(Instant::now() + cooldown.min(LONGEST_COOLDOWN));
                // Every key sees this text, so it does not quote another key's error.
                self.open_because = Some("starts on it keep failing".to_owned());
                self.openings += 1;
            }
        }
    }

    pub(super) fn probed(&mut self, fault: Option<String>) {
        let pause = if fault.is_some() { FIRST_COOLDOWN } else { PROBE_EVERY };
        (self.open_because, self.next_probe) = (fault, Some(Instant::now() + pause));
    }

    pub(super) fn probe_is_due(&self) -> bool {
        self.next_probe.is_none_or(|at| at <= Instant::now())
    }

    pub(super) fn start_time(&self) -> Option<Duration> {
        self.start_time
            .filter(|(_, at)| at.elapsed() < START_TIME_EXPIRY)
            .map(|(average, _)| average)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn cooldowns_grow_until_a_start_works_and_a_lack_of_room_brings_none() {
        let (mut breaker, fault) = (CircuitBreaker::default(), BackendError::retryable("500"));
        (0..10).for_each(|_| breaker.failed(&BackendError::no_capacity("429")));
        (1..FAULTS_TO_OPEN).for_each(|_| breaker.failed(&fault));
        assert!(breaker.open_because.is_none());

        for seconds in [2, 4, 8, 16, 30, 30] {
            // A burst of failures is one cooldown.
            (0..20).for_each(|_| breaker.failed(&fault));
            advance(Duration::from_secs(seconds - 1)).await;
            assert!(breaker.open_because.is_some() && !breaker.probe_is_due());
            advance(Duration::from_secs(1)).await;
            assert!(breaker.probe_is_due());
            breaker.probed(None);
        }

        breaker.started(Duration::from_secs(1));
        breaker.failed(&fault);
        assert!(breaker.open_because.is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn start_times_are_averaged_and_then_forgotten() {
        let mut breaker = CircuitBreaker::default();
        breaker.started(Duration::from_secs(1));
        breaker.started(Duration::from_secs(5));
        assert_eq!(breaker.start_time(), Some(Duration::from_secs(2)));
        advance(START_TIME_EXPIRY).await;
        assert_eq!(breaker.start_time(), None);
    }
}
