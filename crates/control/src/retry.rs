//! Pauses between tries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

/// An endless series of pauses that double up to `longest`. Jitter keeps replicas out of step.
pub(crate) fn delays(first: Duration, longest: Duration) -> ExponentialBackoff {
    let doubling = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest);
    doubling.without_max_times().with_jitter().build()
}

/// A workload can make its agent drop every link, so a call is sent a limited number of times. Only tries
/// in quick succession count, since a long call may outlast any number of links.
pub(crate) struct Tries {
    in_succession: u32,
    latest: Instant,
}

impl Tries {
    const MOST: u32 = 50;
    const QUICK: Duration = Duration::from_secs(1);

    pub(crate) fn new() -> Self {
        Self { in_succession: 0, latest: Instant::now() }
    }

    /// A link notices that it is closed a moment after its calls do.
    pub(crate) async fn pause() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }

    pub(crate) fn allow_another(&mut self) -> bool {
        let is_quick = self.latest.elapsed() < Self::QUICK;
        self.in_succession = if is_quick { self.in_succession + 1 } else { 1 };
        self.latest = Instant::now();
        self.in_succession <= Self::MOST
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_tries_in_quick_succession_run_out() {
        let mut tries = Tries::new();
        for _ in 0..10 * Tries::MOST {
            assert!(tries.allow_another());
            tokio::time::advance(Tries::QUICK).await;
        }
        let quick = std::iter::repeat_with(|| tries.allow_another()).take_while(|it| *it);
        assert_eq!(quick.count(), Tries::MOST as usize);
    }
}
