//! What a sandbox has cost so far.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Money, Rate};

/// A sandbox's billed time and cost. Time is billed in intervals, of which at most one is open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meter {
    pub rate: Rate,
    /// The start of the open interval.
    pub since: Option<Timestamp>,
    /// The length and the cost of the closed intervals.
    pub time: Duration,
    pub cost: Money,
}

impl Meter {
    pub fn time_at(&self, now: Timestamp) -> Duration {
        self.time + self.open_time(now)
    }

    pub fn cost_at(&self, now: Timestamp) -> Money {
        self.cost + self.rate.cost(self.open_time(now))
    }

    /// Begins an interval at this rate, after closing any that is open.
    pub(crate) fn open(&mut self, rate: Rate, at: Timestamp) {
        let at = self.since.map_or(at, |since| since.max(at));
        self.close(at);
        (self.rate, self.since) = (rate, Some(at));
    }

    pub(crate) fn close(&mut self, at: Timestamp) {
        *self = Self { since: None, time: self.time_at(at), cost: self.cost_at(at), ..*self };
    }

    fn open_time(&self, now: Timestamp) -> Duration {
        self.since.map_or(Duration::ZERO, |since| between(since, now))
    }
}

/// The time between two moments, in whole milliseconds as the database stores them, and never negative.
pub(crate) fn between(earlier: Timestamp, later: Timestamp) -> Duration {
    Duration::from_millis((later.as_millisecond() - earlier.as_millisecond()).max(0).unsigned_abs())
}
