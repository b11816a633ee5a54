//! What goes into [`super::apply`], and what comes out.

use std::time::Duration;

use jiff::Timestamp;

use crate::{EndReason, Rate, Sandbox, Start, Version};

#[derive(Clone, Debug, strum::IntoStaticStr)]
pub enum Event {
    /// The scheduler found room, at this price. It may be for another backend than the last time.
    Admit {
        start: Start,
        rate: Rate,
    },
    /// The scheduler found no room.
    Enqueue {
        start: Start,
        rate: Rate,
        cause: String,
    },
    /// The task that was starting the machine has finished. `attempt` is that task's copy of the
    /// record, with what the backend said about the machine.
    StartFinished {
        attempt: Box<Sandbox>,
        outcome: Result<(), Failure>,
    },
    /// A pool's sandbox gives its machine to a start.
    HandOver,
    Stop,
    /// The files that a stopped sandbox kept are no longer wanted.
    Discard,
    SetDeadline(TimeLeft),
    /// Sets the deadline that a paused sandbox gets when it is resumed.
    RunAfterResumeFor(Duration),
    /// `None` is as long as the operator allows.
    KeepPausedFor(Option<Duration>),
    /// The backend has reported a later [`crate::Placement::stale_until`].
    StaleUntil(Timestamp),
    /// Ignored unless the record is still at this version.
    Reported(Version, Report),
}

/// What a replica found out about a sandbox, or did to its machine.
#[derive(Clone, Debug, strum::IntoStaticStr)]
pub enum Report {
    /// The sandbox's check was due, and the replica claimed it with this lease.
    Checked {
        lease: Option<Timestamp>,
        idle_for: Duration,
    },
    Paused {
        detail: Option<String>,
    },
    Ended {
        reason: EndReason,
        detail: Option<String>,
        at: Timestamp,
    },
    /// [`Effect::Halt`] or [`Effect::Remove`] has been carried out.
    Released,
    /// No gateway that can reach the machine has been heard from since this time.
    Unreachable {
        since: Timestamp,
    },
}

/// What must be done to the machine. If the replica dies first, a later check asks for it again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Create or resume it, and answer with [`Event::StartFinished`].
    Start,
    /// Tell the sandbox agent the new limits.
    Configure,
    /// Pause it, and report [`Report::Paused`].
    Pause,
    /// As `Pause`, for a machine that may be paused already, half resumed or gone.
    PauseAgain { detail: Option<String> },
    /// End its processes and keep its files, and report [`Report::Released`].
    Halt,
    /// Remove it, and report [`Report::Released`].
    Remove,
}

/// Why a start did not work.
#[derive(Clone, Debug)]
pub struct Failure {
    pub reason: EndReason,
    pub cause: String,
}

impl Failure {
    pub fn new(cause: impl ToString) -> Self {
        Self { reason: EndReason::StartFailed, cause: cause.to_string() }
    }
}

/// How long from now a sandbox is to run.
#[derive(Clone, Copy, Debug)]
pub enum TimeLeft {
    Exactly(Duration),
    AtLeast(Duration),
}

/// The operator's limits that the lifecycle needs.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_idle_timeout: Duration,
    /// How long a paused sandbox may be kept.
    pub retention: Duration,
}

impl Event {
    /// A report about the sandbox as it was when this copy of its record was read.
    pub fn about(seen: &Sandbox, report: Report) -> Self {
        Self::Reported(seen.version(), report)
    }

    /// How long the sandbox has had no calls, as far as this event knows.
    pub(super) fn idle_for(&self) -> Duration {
        match self {
            Self::Reported(_, Report::Checked { idle_for, .. }) => *idle_for,
            _ => Duration::ZERO,
        }
    }

    /// The latest time for the sandbox's next check.
    pub(super) fn check_by(&self, record: &Sandbox, now: Timestamp) -> Timestamp {
        match (self, record.check_at) {
            // If its gateway comes back, that makes the machine agree with the record at once.
            (Self::Reported(_, Report::Unreachable { .. }), _) => now,
            // A change of terms must not put off a check that is waiting.
            (Self::KeepPausedFor(_) | Self::RunAfterResumeFor(_), Some(planned)) => planned,
            _ => Timestamp::MAX,
        }
    }
}
