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

const ABANDONED: &str = "the gateway that was starting it went away";
const NODE_LOST: &str = "the gateway on its machine went away";
const PAUSED_TOO_LONG: &str = "it was paused for longer than paused sandboxes are kept";
pub const DEADLINE_PASSED: &str = "its timeout ran out";

/// The new record and what to do to the machine, or `None` if the event does not apply.
pub fn apply(
    record: &Sandbox,
    event: Event,
    now: Timestamp,
    limits: Limits,
) -> Option<(Sandbox, Option<Effect>)> {
    use Phase::{Ended, Paused, Queued, Running, Starting};
    let mut next = record.clone();
    let mut idle = Duration::ZERO;
    let check_by = match event {
        // If the gateway comes back, it makes the machine agree with the record at once.
        Event::Report(_, Report::Unreachable { .. }) => Some(now),
        // A change of terms must not put off a check that is waiting.
        Event::KeepPausedFor(_) | Event::RunAfterResumeFor(_) => record.check_at,
        _ => None,
    };

    let effect = match (record.phase, event) {
        (_, Event::Admit { start, rate }) if record.possible_start() == Some(start) => {
            next.admit(start, rate, now)
        }
        (_, Event::Enqueue { start, rate, cause }) if record.possible_start() == Some(start) => {
            next.enqueue(start, rate, cause, now)
        }
        (Queued(start) | Starting(start), Event::StartFinished { attempt, outcome })
            if attempt.generation == record.generation =>
        {
            let is_same_machine = next.learn_from(&attempt);
            match outcome {
                Ok(()) if is_same_machine && record.phase == Starting(start) => {
                    next.run(&attempt, now)
                }
                Ok(()) => return None,
                Err(failure) => next.fail_start(start, failure, now),
            }
        }
        // The start was cut short, but it may have woken or made the machine since.
        (Paused, Event::StartFinished { .. }) => next.pause_again(),
        (Ended(_), Event::StartFinished { attempt, .. }) if next.learn_from(&attempt) => {
            next.machine = MachineState::Present;
            next.release(now)
        }

        (Running, Event::HandOver) => {
            next.machine = MachineState::Removed;
            next.end(EndReason::Requested, Some("a start took its machine".into()), now, now)
        }
        (Ended(_), Event::Discard) if record.has_machine() => {
            next.keep_stopped_for = None;
            next.release(now)
        }
        (Ended(_), Event::Stop | Event::KeepPausedFor(_)) => return None,
        (_, Event::Stop) => next.end(EndReason::Requested, None, now, now),
        (_, Event::KeepPausedFor(time)) => {
            next.terms.keep_paused_for = time;
            None
        }
        // A deadline that has passed stays, since a replica may be pausing the machine already.
        (Running, Event::SetDeadline(_)) if record.deadline_has_passed(now) => next.time_out(now),
        (Running, Event::SetDeadline(left)) => {
            next.set_deadline(record.time_to_grant(left, now)?, now, limits);
            Some(Effect::Configure)
        }
        (Paused, Event::RunAfterResumeFor(time)) if record.terms.run_for.is_some() => {
            next.set_deadline(time, now, limits);
            None
        }

        (phase, Event::Report(generation, report)) if generation == record.generation => {
            match (phase, report) {
                (_, Report::Checked { lease, .. }) if lease != record.lease_until => return None,
                (Queued(start) | Starting(start), Report::Checked { .. }) => {
                    next.fail_start(start, Failure::new(ABANDONED), now)
                }
                (Running, Report::Checked { idle_for, .. }) => {
                    idle = idle_for;
                    next.enforce_limits(idle_for, now)
                }
                (Paused, Report::Checked { .. })
                    if record.paused_until(limits.retention) <= now =>
                {
                    next.end(EndReason::Lifetime, Some(PAUSED_TOO_LONG.into()), now, now)
                }
                (Paused, Report::Checked { .. }) => next.pause_again(),
                (Ended(_), Report::Checked { .. }) => next.release(now),

                (Paused, Report::Paused { .. }) => None,
                (
                    Running | Queued(Start::Resume) | Starting(Start::Resume),
                    Report::Paused { detail },
                ) => next.pause(detail, now),
                (Ended(_), Report::Ended { .. }) => return None,
                (_, Report::Ended { reason, detail, at }) => next.end(reason, detail, at, now),
                (Ended(_), Report::Released | Report::Unreachable { .. }) => next.finish_release(),

                (Paused, Report::Unreachable { .. }) => return None,
                (
                    Queued(Start::Resume) | Starting(Start::Resume),
                    Report::Unreachable { since },
                ) => next.pause(Some(format!("it could not be resumed: {ABANDONED}")), since),
                (Queued(start) | Starting(start), Report::Unreachable { since }) => {
                    next.fail_start(start, Failure::new(ABANDONED), since.min(now));
                    next.finish_release()
                }
                (Running, Report::Unreachable { since }) => {
                    next.end(EndReason::BackendLost, Some(NODE_LOST.into()), since, now);
                    next.finish_release()
                }
                (_, Report::Paused { .. } | Report::Released) => return None,
            }
        }
        _ => return None,
    };

    next.schedule(effect.as_ref(), idle, now, limits);
    next.check_at = next.check_at.map(|at| check_by.map_or(at, |latest| latest.min(at)));
    Some((next, effect))
}
