//! A sandbox's record. Once it is stored, only [`crate::lifecycle::apply`] changes its phase.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Meter, Phase, Placement, SandboxId, Spec, Start, State, Tags, Terms, meter::between};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    /// The name of the key that started the sandbox, if the gateway needed keys.
    pub owner: Option<String>,
    pub tags: Tags,
    /// The image as the caller named it, before aliases were applied.
    pub image: String,
    /// `spec.resources` holds what the backend actually allocated.
    pub spec: Spec,
    #[serde(default)]
    pub terms: Terms,
    pub placement: Placement,
    /// How long the sandbox's files are kept after a stop, for a restart.
    pub keep_stopped_for: Option<Duration>,
    /// A hash of the start request. It distinguishes a retry from a different request with the same
    /// idempotency key.
    pub request_digest: Option<String>,

    #[serde(flatten)]
    pub phase: Phase,
    pub state_since: Timestamp,
    /// Rises when a start begins or ends, at every other change of phase, and whenever the machine of a
    /// paused or ended sandbox must be paused, halted or removed. Reports from before are then stale.
    #[serde(skip)]
    pub generation: u32,
    /// The sandbox came to its phase because a start failed or was cancelled.
    #[serde(default)]
    pub start_was_cut_short: bool,
    pub machine: MachineState,
    /// When a replica next has to check the sandbox. `None` once it has ended and its machine is removed.
    #[serde(skip)]
    pub check_at: Option<Timestamp>,
    /// A replica is working on the sandbox. Other replicas do not check it before this time.
    #[serde(skip)]
    pub lease_until: Option<Timestamp>,

    /// For display only: what the sandbox is waiting for, or the cause of its end.
    pub detail: Option<String>,
    /// For display only: the latest changes of state, oldest first.
    pub history: Vec<Transition>,
    pub created_at: Timestamp,
    /// When the sandbox first entered `running`.
    pub started_at: Option<Timestamp>,
    /// Time spent in `running` before `state_since`.
    pub lived: Duration,
    pub meter: Meter,
    /// When the sandbox would end if no more calls came. Budgets reserve its cost until then.
    #[serde(default)]
    pub reserved_until: Timestamp,
}

/// Whether a sandbox's machine exists. After the sandbox ends, the machine counts as existing until
/// the backend confirms its removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MachineState {
    Present,
    /// The machine's processes have ended, and its files are kept for a restart.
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

/// A report applies only to the version of the record that its replica read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    generation: u32,
    /// Shows the changes of an older replica, which leaves the generation as it is.
    state_since: Timestamp,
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
            start_was_cut_short: false,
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

    pub fn version(&self) -> Version {
        Version { generation: self.generation, state_since: self.state_since }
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

    /// The id of the sandbox's machine on the backend.
    pub fn machine_id(&self) -> &SandboxId {
        self.placement.machine.as_ref().unwrap_or(&self.id)
    }

    pub fn has_machine(&self) -> bool {
        self.machine != MachineState::Removed
    }

    /// Whether the sandbox counts against the caps, or is queued.
    pub fn is_active(&self) -> bool {
        match self.phase {
            Phase::Queued(_) | Phase::Starting(_) | Phase::Running => true,
            Phase::Paused => false,
            Phase::Ended(_) => self.machine == MachineState::Present,
        }
    }

    /// How much longer the sandbox would run if no more calls came.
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

    /// `None` unless the sandbox is running and has a deadline.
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
