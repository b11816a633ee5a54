//! Whether this replica has been reaching the database, going by the read of the keys that comes every second.

use std::time::Duration;

use parking_lot::Mutex;
use sandgate_model::lifecycle::LEASE;
use tokio::time::Instant;

/// After a silence this long, other replicas may have failed to renew their leases too.
const OUTAGE: Duration = LEASE.checked_div(2).expect("the divisor is not zero");

pub(crate) struct DatabaseMonitor(Mutex<Answers>);

struct Answers {
    latest: Instant,
    /// The end of the last outage, or else this replica's start.
    steady_since: Instant,
    had_outage: bool,
}

impl DatabaseMonitor {
    pub(crate) fn new() -> Self {
        let now = Instant::now();
        Self(Answers { latest: now, steady_since: now, had_outage: false }.into())
    }

    pub(crate) fn note_answer(&self) {
        let mut answers = self.0.lock();
        if answers.latest.elapsed() > OUTAGE {
            (answers.steady_since, answers.had_outage) = (Instant::now(), true);
        }
        answers.latest = Instant::now();
    }

    pub(super) fn silent_for(&self) -> Duration {
        self.0.lock().latest.elapsed()
    }

    pub(super) fn steady_for(&self) -> Duration {
        if self.silent_for() > OUTAGE {
            Duration::ZERO
        } else {
            self.0.lock().steady_since.elapsed()
        }
    }

    /// Whether a lease may have lapsed only because its holder could not reach the database either.
    pub(super) fn had_recent_outage(&self) -> bool {
        let had_outage = self.0.lock().had_outage;
        self.steady_for() < OUTAGE && (had_outage || self.silent_for() > OUTAGE)
    }
}
