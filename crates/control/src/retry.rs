//! Pauses between tries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// They double up to `longest` and never run out. Jitter keeps replicas out of step.
pub(crate) fn delays(first: Duration, longest: Duration) -> ExponentialBackoff {
    let doubling = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest);
    doubling.without_max_times().with_jitter().build()
}
