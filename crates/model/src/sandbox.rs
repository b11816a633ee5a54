//! All that is known about one sandbox. Every change of state goes through [`Sandbox::enter`], which
//! is what keeps the meter running exactly while a machine does.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{EndReason, Money, Placement, Rate, SandboxId, Spec, State, Tags, Terms};

/// A sandbox that is paused between steps changes state without end.
const MAX_HISTORY: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    /// The name of the key that started it, if keys were on.
    pub owner: Option<String>,
    pub tags: Tags,
    /// As the caller named it, before any alias.
    pub image: String,
    /// With the resources that the backend really allocated.
    pub spec: Spec,
    #[serde(default)]
    pub terms: Terms,
    pub placement: Placement,
    /// How long its files are kept after a stop, for a restart.
    pub keep_stopped_for: Option<Duration>,
    /// Tells a repeat of the start from another start with the same idempotency key.
    pub request_digest: Option<String>,

    pub state: State,
    pub state_since: Timestamp,
    pub end_reason: Option<EndReason>,
    /// What it is waiting for, or the cause of its end.
    pub detail: Option<String>,
    pub machine: MachineState,
    pub created_at: Timestamp,
    /// When it first ran.
    pub started_at: Option<Timestamp>,
    /// The latest changes of state, oldest first.
    pub history: Vec<Transition>,
    /// Time spent in `running` before `state_since`.
    pub lived: Duration,
    pub meter: Meter,
    /// When it would end by itself if no more calls came, as last seen. Budgets reserve its cost until then.
    #[serde(default)]
    pub reserved_until: Timestamp,
    /// When a gateway next has to look at it. `None` once nothing of it is left.
    #[serde(skip)]
    pub check_at: Option<Timestamp>,
}

/// A machine outlasts its sandbox's end until the backend has confirmed its removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MachineState {
    Present,
    /// Its processes have ended, and its files wait for a restart.
    Halted,
    Removed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transition {
    pub from: State,
    pub to: State,
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

    fn close(&mut self, at: Timestamp) {
        *self = Self { since: None, time: self.time_at(at), cost: self.cost_at(at), ..*self };
    }

    fn open_time(&self, now: Timestamp) -> Duration {
        self.since.map_or(Duration::ZERO, |since| between(since, now))
    }
}

impl Sandbox {
    /// A sandbox that is starting, and so already costs money.
    pub fn new(
        id: SandboxId,
        spec: Spec,
        placement: Placement,
        rate: Rate,
        now: Timestamp,
    ) -> Self {
        Self {
            id,
            owner: None,
            tags: Tags::default(),
            image: String::new(),
            spec,
            terms: Terms::default(),
            placement,
            keep_stopped_for: None,
            request_digest: None,
            state: State::Starting,
            state_since: now,
            end_reason: None,
            detail: None,
            machine: MachineState::Present,
            created_at: now,
            started_at: None,
            history: Vec::new(),
            lived: Duration::ZERO,
            meter: Meter { rate, since: Some(now), time: Duration::ZERO, cost: Money::default() },
            reserved_until: now,
            check_at: Some(now),
        }
    }

    pub fn enter(&mut self, state: State, at: Timestamp) {
        // Replicas' clocks differ, and so do backends'.
        let at = at.max(self.state_since);
        self.lived = self.lived_at(at);
        if matches!(state, State::Starting | State::Running) {
            self.meter.since.get_or_insert(at);
        } else {
            self.meter.close(at);
        }
        if state == State::Running {
            self.started_at.get_or_insert(at);
        }
        if self.history.len() == MAX_HISTORY {
            self.history.remove(0);
        }
        self.history.push(Transition { from: self.state, to: state, at });
        (self.state, self.state_since) = (state, at);
        (self.end_reason, self.detail) = (None, None);
        self.placement.waits_for.clear();
        self.reserve(at, Duration::ZERO);
    }

    /// Begins a start at this rate, also in the middle of one on another backend.
    pub fn admit(&mut self, rate: Rate, at: Timestamp) {
        let at = at.max(self.meter.since.unwrap_or(self.state_since));
        self.meter.close(at);
        (self.meter.rate, self.meter.since) = (rate, Some(at));
        self.machine = MachineState::Present;
        if self.state == State::Starting {
            self.reserve(at, Duration::ZERO);
        } else {
            self.enter(State::Starting, at);
        }
    }

    /// How long it would run if no more calls came.
    pub fn window(&self, now: Timestamp, idle_for: Duration) -> Duration {
        let idle_left = self.spec.idle_timeout.saturating_sub(idle_for);
        let to_deadline = self.time_to_deadline(now).unwrap_or(Duration::MAX);
        idle_left.min(to_deadline).min(self.lifetime_left(now))
    }

    pub fn reserve(&mut self, now: Timestamp, idle_for: Duration) {
        self.reserved_until = now.checked_add(self.window(now, idle_for)).unwrap_or(Timestamp::MAX);
    }

    /// What its machine is called on the backend.
    pub fn machine_id(&self) -> &SandboxId {
        self.placement.machine.as_ref().unwrap_or(&self.id)
    }

    /// Whether it takes up room on its backend, or waits for some. One that has ended does until its machine is gone.
    pub fn is_active(&self) -> bool {
        self.state != State::Paused
            && (self.state.is_pending() || self.machine == MachineState::Present)
    }

    pub fn end(&mut self, reason: EndReason, detail: Option<String>, at: Timestamp) {
        self.enter(reason.state(), at);
        (self.end_reason, self.detail) = (Some(reason), detail);
    }

    pub fn ended_at(&self) -> Option<Timestamp> {
        self.state.has_ended().then_some(self.state_since)
    }

    /// When the files of a stopped sandbox go.
    pub fn kept_until(&self) -> Option<Timestamp> {
        let kept_for = self.keep_stopped_for.filter(|_| self.machine != MachineState::Removed);
        Some(self.ended_at()? + kept_for?)
    }

    pub fn lifetime_left(&self, now: Timestamp) -> Duration {
        self.spec.max_lifetime.saturating_sub(self.lived_at(now))
    }

    /// `None` unless it runs and has a deadline.
    pub fn time_to_deadline(&self, now: Timestamp) -> Option<Duration> {
        let run_for = self.terms.run_for.filter(|_| self.state == State::Running)?;
        Some(run_for.saturating_sub(between(self.state_since, now)))
    }

    fn lived_at(&self, now: Timestamp) -> Duration {
        match self.state {
            State::Running => self.lived + between(self.state_since, now),
            _ => self.lived,
        }
    }
}

/// In whole milliseconds, as the ledger has them.
fn between(earlier: Timestamp, later: Timestamp) -> Duration {
    Duration::from_millis((later.as_millisecond() - earlier.as_millisecond()).max(0).unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Resources;

    #[test]
    fn starting_costs_money_but_no_lifetime_and_a_pause_costs_neither() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let spec = Spec {
            resources: Resources::default(),
            network: true,
            own_kernel: false,
            idle_timeout: Duration::MAX,
            max_lifetime: Duration::from_secs(100),
        };
        let nano_a_second = Rate { per_hour: Money::from_nanos(3600) };
        let mut sandbox =
            Sandbox::new(SandboxId::random(), spec, Placement::default(), nano_a_second, at(0));

        sandbox.enter(State::Running, at(5));
        sandbox.enter(State::Paused, at(15));
        sandbox.enter(State::Running, at(500));
        assert_eq!(sandbox.lifetime_left(at(520)), Duration::from_secs(70));

        sandbox.end(EndReason::Requested, None, at(530));
        assert_eq!(sandbox.meter.cost_at(at(9999)).nanos(), 45);
    }
}
