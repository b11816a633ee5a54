//! A sandbox's record. Once it is stored, only [`crate::lifecycle::apply`] changes its phase.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Meter, Phase, Placement, SandboxId, Spec, Start, State, Tags, Terms, meter::between};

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

    #[serde(flatten)]
    pub phase: Phase,
    pub state_since: Timestamp,
    /// Rises with each change after which earlier reports about the machine no longer apply.
    #[serde(default)]
    pub generation: u32,
    pub machine: MachineState,
    /// When a replica next has to check the sandbox. `None` once nothing of it is left.
    #[serde(skip)]
    pub check_at: Option<Timestamp>,
    /// A replica is working on the sandbox. Other replicas do not check it before this time.
    #[serde(skip)]
    pub lease_until: Option<Timestamp>,

    /// For people: what the sandbox is waiting for, or the cause of its end.
    pub detail: Option<String>,
    /// For people: the latest changes of state, oldest first.
    pub history: Vec<Transition>,
    pub created_at: Timestamp,
    /// When it first ran.
    pub started_at: Option<Timestamp>,
    /// Time spent in `running` before `state_since`.
    pub lived: Duration,
    pub meter: Meter,
    /// When it would end by itself if no more calls came. Budgets reserve its cost until then.
    #[serde(default)]
    pub reserved_until: Timestamp,
}

/// A machine outlasts its sandbox's end until the backend has confirmed its removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MachineState {
    Present,
    /// Its processes have ended, and its files wait for a restart.
    Halted,
    /// There is no machine, or none yet.
    Removed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transition {
    pub from: State,
    pub to: State,
    pub at: Timestamp,
}

impl Sandbox {
    /// A sandbox that has not been admitted, and so has no machine and costs nothing.
    pub fn new(id: SandboxId, spec: Spec, placement: Placement, now: Timestamp) -> Self {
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
            phase: Phase::Queued(Start::Create),
            state_since: now,
            generation: 0,
            machine: MachineState::Removed,
            check_at: None,
            lease_until: None,
            detail: None,
            history: Vec::new(),
            created_at: now,
            started_at: None,
            lived: Duration::ZERO,
            meter: Meter::default(),
            reserved_until: now,
        }
    }

    pub fn state(&self) -> State {
        self.phase.state()
    }

    /// The start that is in progress, or else the one that would make the sandbox run again.
    pub fn possible_start(&self) -> Option<Start> {
        match self.phase {
            Phase::Queued(start) | Phase::Starting(start) => Some(start),
            Phase::Paused => Some(Start::Resume),
            Phase::Ended(_) if self.machine == MachineState::Halted => Some(Start::Restart),
            Phase::Running | Phase::Ended(_) => None,
        }
    }

    /// What its machine is called on the backend.
    pub fn machine_id(&self) -> &SandboxId {
        self.placement.machine.as_ref().unwrap_or(&self.id)
    }

    pub fn has_machine(&self) -> bool {
        self.machine != MachineState::Removed
    }

    /// Whether it holds a place under the caps, or waits for one.
    pub fn is_active(&self) -> bool {
        match self.phase {
            Phase::Queued(_) | Phase::Starting(_) | Phase::Running => true,
            Phase::Paused => false,
            Phase::Ended(_) => self.machine == MachineState::Present,
        }
    }

    /// How long it would run if no more calls came.
    pub fn window(&self, now: Timestamp, idle_for: Duration) -> Duration {
        let idle_left = self.spec.idle_timeout.saturating_sub(idle_for);
        let to_deadline = self.time_to_deadline(now).unwrap_or(Duration::MAX);
        idle_left.min(to_deadline).min(self.lifetime_left(now))
    }

    pub fn ended_at(&self) -> Option<Timestamp> {
        self.state().has_ended().then_some(self.state_since)
    }

    /// When the files of a stopped sandbox are removed.
    pub fn kept_until(&self) -> Option<Timestamp> {
        Some(self.ended_at()? + self.keep_stopped_for.filter(|_| self.has_machine())?)
    }

    /// When a paused sandbox ends, given the longest time that the operator allows.
    pub fn paused_until(&self, retention: Duration) -> Timestamp {
        self.state_since + self.terms.keep_paused_for.unwrap_or(retention).min(retention)
    }

    pub fn lifetime_left(&self, now: Timestamp) -> Duration {
        self.spec.max_lifetime.saturating_sub(self.lived_at(now))
    }

    /// `None` unless it runs and has a deadline.
    pub fn time_to_deadline(&self, now: Timestamp) -> Option<Duration> {
        let run_for = self.terms.run_for.filter(|_| self.phase == Phase::Running)?;
        Some(run_for.saturating_sub(between(self.state_since, now)))
    }

    pub(crate) fn lived_at(&self, now: Timestamp) -> Duration {
        match self.phase {
            Phase::Running => self.lived + between(self.state_since, now),
            _ => self.lived,
        }
    }
}
