//! A sandbox's lifecycle, as one pure function. `docs/architecture.md` shows it as a table.
//!
//! A replica locks the record, calls [`apply`], stores the result, and only then carries out the
//! [`Effect`]. Any event may come late, twice or never.

mod event;
mod phase;
mod steps;
#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;

pub use self::{
    event::{Effect, Event, Failure, Limits, Report, TimeLeft},
    phase::{EndReason, Phase, Start, State},
};
use crate::{MachineState, Sandbox};

/// How long a replica may work on a sandbox without renewing its lease, before another takes over.
pub const LEASE: Duration = Duration::from_secs(20);
/// The `detail` of a sandbox that its deadline ended.
pub const DEADLINE_PASSED: &str = "its timeout ran out";

/// The new record and what to do to the machine, or `None` if the event does not apply.
#[rustfmt::skip]
pub fn apply(record: &Sandbox, event: Event, now: Timestamp, limits: Limits) -> Option<(Sandbox, Option<Effect>)> {
    use {Event::*, Phase::*};
    let mut next = record.clone();
    let (idle_for, check_by) = (event.idle_for(), event.check_by(record, now));

    let effect = match (record.phase, event) {
        // Starts.
        (_, Admit { start, .. } | Enqueue { start, .. }) if record.possible_start() != Some(start) => return None,
        (_, Admit { start, rate }) => next.admit(start, rate, now),
        (_, Enqueue { start, rate, cause }) => next.enqueue(start, rate, cause, now),
        (Queued(start) | Starting(start), StartFinished { attempt, outcome }) => match outcome {
            _ if attempt.generation != record.generation => return None,
            Ok(()) if record.phase == Starting(start) && record.is_machine_of(&attempt) => next.run(&attempt, now),
            Ok(()) => return None,
            Err(failure) => next.learn_from(&attempt).fail_start(start, failure, now),
        },
        // The start was cut short, but it may have resumed or made the machine since.
        (Paused, StartFinished { .. }) => next.pause_again(),
        (Ended(_), StartFinished { attempt, .. }) if record.is_machine_of(&attempt) => {
            next.learn_from(&attempt).machine = MachineState::Present;
            next.release(now)
        }
        (Running, HandOver) => next.hand_over(now),

        // What callers ask for.
        (Ended(_), Stop | KeepPausedFor(_)) => return None,
        (_, Stop) => next.end(EndReason::Requested, None, now, now),
        (Ended(_), Discard) if record.has_machine() => next.discard(now),
        (_, KeepPausedFor(time)) => next.keep_paused_for(time),
        // A deadline that has passed stays, since a replica may be pausing the machine already.
        (Running, SetDeadline(_)) if record.deadline_has_passed(now) => next.time_out(now),
        (Running, SetDeadline(left)) => next.set_deadline(record.time_to_grant(left, now)?, now, limits),
        (Paused, RunAfterResumeFor(time)) if record.terms.run_for.is_some() => next.set_deadline(time, now, limits),

        // This is true in any phase, and leaves the lease and the next check as they are.
        (_, StaleUntil(time)) => {
            next.placement.raise_stale_until(Some(time));
            return Some((next, None));
        }

        // What replicas find out, unless the record has moved on since they read it.
        (phase, Reported(version, report)) if version == record.version() => match (phase, report) {
            (_, Report::Checked { lease, .. }) if lease != record.lease_until => return None,
            (Queued(start) | Starting(start), Report::Checked { .. }) => next.abandon_start(start, now),
            (Running, Report::Checked { .. }) => next.enforce_limits(idle_for, now),
            (Paused, Report::Checked { .. }) => next.enforce_retention(now, limits),
            (Ended(_), Report::Checked { .. }) => next.release(now),

            (Running | Paused, Report::Paused { detail }) => next.pause(detail, now),
            (Queued(Start::Resume) | Starting(Start::Resume), Report::Paused { detail }) => next.pause(detail, now),
            (Ended(_), Report::Released) => next.finish_release(),
            (_, Report::Paused { .. } | Report::Released) => return None,

            (Ended(_), Report::Ended { .. }) | (Paused, Report::Unreachable { .. }) => return None,
            (_, Report::Ended { reason, detail, at }) => next.end(reason, detail, at, now),
            (_, Report::Unreachable { since }) => next.write_off(since.min(now)),
        },
        _ => return None,
    };

    next.schedule(effect.as_ref(), idle_for, now, limits);
    next.check_at = next.check_at.map(|at| at.min(check_by));
    Some((next, effect))
}
