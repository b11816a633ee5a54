//! The changes to a record that [`super::apply`] chooses between. Each returns what to do to the machine.

use std::time::Duration;

use jiff::Timestamp;

use super::{DEADLINE_PASSED, Effect, EndReason, Failure, LEASE, Limits, Phase, Start, TimeLeft};
use crate::{MachineState, Rate, Sandbox, Transition, meter::between};

/// A sandbox that is paused between steps changes state without end.
const MAX_HISTORY: usize = 64;
/// The longest that a lost machine goes unnoticed while no replica has a link to it.
const CHECK_RUNNING_EVERY: Duration = Duration::from_secs(60);

const ABANDONED: &str = "the gateway that was starting it went away";
const NODE_LOST: &str = "the gateway on its machine went away";
const NOT_RESUMED: &str = "it could not be resumed";

impl Sandbox {
    pub(super) fn admit(&mut self, start: Start, rate: Rate, now: Timestamp) -> Option<Effect> {
        self.enter(Phase::Starting(start), now);
        self.meter.open(rate, now.max(self.state_since));
        self.machine = MachineState::Present;
        Some(Effect::Start)
    }

    pub(super) fn enqueue(
        &mut self,
        start: Start,
        rate: Rate,
        cause: String,
        now: Timestamp,
    ) -> Option<Effect> {
        self.enter(Phase::Queued(start), now);
        (self.meter.rate, self.detail) = (rate, Some(cause));
        self.machine = match start {
            Start::Create => MachineState::Removed,
            Start::Resume | Start::Restart => MachineState::Present,
        };
        None
    }

    /// Whether `attempt` was starting this record's machine, and not waiting in the queue or trying another.
    pub(super) fn is_machine_of(&self, attempt: &Self) -> bool {
        matches!(attempt.phase, Phase::Starting(_))
            && attempt.placement.backend == self.placement.backend
            && attempt.machine_id() == self.machine_id()
    }

    /// Copies what the backend told `attempt` about this record's machine.
    pub(super) fn learn_from(&mut self, attempt: &Self) -> &mut Self {
        if self.is_machine_of(attempt) {
            self.placement.handle.clone_from(&attempt.placement.handle);
            self.placement.limitations.clone_from(&attempt.placement.limitations);
        }
        self
    }

    pub(super) fn run(&mut self, attempt: &Self, now: Timestamp) -> Option<Effect> {
        self.learn_from(attempt);
        // A resume that failed does not raise this, because no caller has used the machine since.
        self.placement.raise_stale_until(attempt.placement.stale_until);
        self.spec.resources.clone_from(&attempt.spec.resources);
        self.terms.command.clone_from(&attempt.terms.command);
        (self.meter.rate, self.keep_stopped_for) = (attempt.meter.rate, attempt.keep_stopped_for);
        self.enter(Phase::Running, now);
        self.started_at.get_or_insert(self.state_since);
        None
    }

    /// Only a first start fails for good. The others go back to where they were, so that no file is lost.
    pub(super) fn fail_start(
        &mut self,
        start: Start,
        Failure { reason, cause }: Failure,
        now: Timestamp,
    ) -> Option<Effect> {
        match start {
            Start::Create => self.end(reason, Some(cause), now, now),
            Start::Restart => self.end(EndReason::Requested, Some(cause), now, now),
            // The machine may be running, so it is billed until it has been paused.
            Start::Resume => {
                Some(Effect::PauseAgain { detail: Some(format!("{NOT_RESUMED}: {cause}")) })
            }
        }
    }

    pub(super) fn abandon_start(&mut self, start: Start, at: Timestamp) -> Option<Effect> {
        self.fail_start(start, Failure::new(ABANDONED), at)
    }

    /// Stops the cost and frees the place of a sandbox whose machine no gateway can reach.
    pub(super) fn write_off(&mut self, at: Timestamp) -> Option<Effect> {
        match self.phase.start() {
            Some(Start::Resume) => {
                return self.pause(Some(format!("{NOT_RESUMED}: {ABANDONED}")), at);
            }
            Some(start) => self.abandon_start(start, at),
            None if self.phase == Phase::Running && self.terms.pause_at_deadline => {
                return self.pause(Some(NODE_LOST.into()), at);
            }
            None if self.phase == Phase::Running => {
                self.end(EndReason::BackendLost, Some(NODE_LOST.into()), at, at)
            }
            None => None,
        };
        self.finish_release()
    }

    pub(super) fn hand_over(&mut self, now: Timestamp) -> Option<Effect> {
        self.machine = MachineState::Removed;
        self.end(EndReason::Requested, Some("a start took its machine".into()), now, now)
    }

    pub(super) fn discard(&mut self, now: Timestamp) -> Option<Effect> {
        self.keep_stopped_for = None;
        self.release(now)
    }

    pub(super) fn keep_paused_for(&mut self, time: Option<Duration>) -> Option<Effect> {
        self.terms.keep_paused_for = time;
        None
    }

    pub(super) fn pause(&mut self, detail: Option<String>, at: Timestamp) -> Option<Effect> {
        self.enter(Phase::Paused, at);
        self.detail = detail.or(self.detail.take());
        None
    }

    pub(super) fn pause_again(&mut self) -> Option<Effect> {
        self.generation += 1;
        Some(Effect::PauseAgain { detail: None })
    }

    /// A check before the end of the retention means that the machine may not be paused.
    pub(super) fn enforce_retention(&mut self, now: Timestamp, limits: Limits) -> Option<Effect> {
        if self.paused_until(limits.retention) > now {
            return self.pause_again();
        }
        let detail = "it was paused for longer than paused sandboxes are kept";
        self.end(EndReason::Lifetime, Some(detail.into()), now, now)
    }

    pub(super) fn enforce_limits(&mut self, idle_for: Duration, now: Timestamp) -> Option<Effect> {
        let is_idle = idle_for >= self.spec.idle_timeout;
        if self.lifetime_left(now).is_zero() {
            self.end(EndReason::Lifetime, None, now, now)
        } else if self.deadline_has_passed(now) || (is_idle && self.terms.run_for.is_some()) {
            self.time_out(now)
        } else if is_idle {
            self.end(EndReason::Idle, None, now, now)
        } else {
            None
        }
    }

    pub(super) fn deadline_has_passed(&self, now: Timestamp) -> bool {
        self.time_to_deadline(now) == Some(Duration::ZERO)
    }

    pub(super) fn time_out(&mut self, now: Timestamp) -> Option<Effect> {
        if self.terms.pause_at_deadline {
            return Some(Effect::Pause);
        }
        self.end(EndReason::Lifetime, Some(DEADLINE_PASSED.into()), now, now)
    }

    /// `None` if the sandbox has that much time already.
    pub(super) fn time_to_grant(&self, left: TimeLeft, now: Timestamp) -> Option<Duration> {
        match left {
            TimeLeft::Exactly(left) => Some(left),
            TimeLeft::AtLeast(left) => (self.time_to_deadline(now)? < left).then_some(left),
        }
    }

    /// The idle timeout becomes the time that is left. So the sandbox agent still ends the sandbox if no
    /// gateway does, and budgets reserve no more than the sandbox can spend.
    pub(super) fn set_deadline(
        &mut self,
        left: Duration,
        now: Timestamp,
        limits: Limits,
    ) -> Option<Effect> {
        let is_running = self.phase == Phase::Running;
        let ran = if is_running { between(self.state_since, now) } else { Duration::ZERO };
        self.terms.run_for = Some(ran + left);
        self.spec.idle_timeout = left.min(limits.max_idle_timeout);
        is_running.then_some(Effect::Configure)
    }

    /// The cost stops `at` the end, which may have been noticed only `now`.
    pub(super) fn end(
        &mut self,
        reason: EndReason,
        detail: Option<String>,
        at: Timestamp,
        now: Timestamp,
    ) -> Option<Effect> {
        if !reason.allows_restart() || self.phase.start() == Some(Start::Create) {
            self.keep_stopped_for = None;
        }
        self.enter(Phase::Ended(reason), at.min(now));
        self.detail = detail;
        self.release(now)
    }

    /// Chooses between halting and removing the machine of a sandbox that has ended.
    pub(super) fn release(&mut self, now: Timestamp) -> Option<Effect> {
        if !self.has_machine() {
            return None;
        }
        self.generation += 1;
        if self.kept_until().is_some_and(|until| until > now) {
            return Some(Effect::Halt);
        }
        (self.keep_stopped_for, self.machine) = (None, MachineState::Present);
        Some(Effect::Remove)
    }

    pub(super) fn finish_release(&mut self) -> Option<Effect> {
        let is_kept = self.kept_until().is_some();
        self.machine = if is_kept { MachineState::Halted } else { MachineState::Removed };
        None
    }

    /// Sets the lease, the next check, and the time until which budgets reserve the sandbox's cost.
    pub(super) fn schedule(
        &mut self,
        effect: Option<&Effect>,
        idle_for: Duration,
        now: Timestamp,
        limits: Limits,
    ) {
        let needs_report = effect.is_some_and(|effect| *effect != Effect::Configure);
        self.lease_until = (needs_report || self.phase.start().is_some()).then(|| now + LEASE);
        let window = self.window(now, idle_for);
        self.reserved_until = now.checked_add(window).unwrap_or(Timestamp::MAX);
        self.check_at = match self.phase {
            _ if self.lease_until.is_some() => self.lease_until,
            Phase::Queued(_) | Phase::Starting(_) | Phase::Running => {
                Some(now + window.min(CHECK_RUNNING_EVERY))
            }
            Phase::Paused => Some(self.paused_until(limits.retention)),
            Phase::Ended(_) => self.kept_until(),
        };
    }

    /// Every change of phase comes through here, which stops the meter whenever the machine should not run.
    fn enter(&mut self, phase: Phase, at: Timestamp) {
        if phase == self.phase {
            return;
        }
        // Replicas' clocks differ, and so do backends'.
        let at = at.max(self.state_since);
        if !matches!(phase, Phase::Starting(_) | Phase::Running) {
            self.meter.close(at);
        }
        // One start keeps its generation, however often it goes back to the queue.
        if phase.start().is_none() || self.phase.start().is_none() {
            self.generation += 1;
        }
        if self.history.len() == MAX_HISTORY {
            self.history.remove(0);
        }
        self.history.push(Transition { from: self.state(), to: phase.state(), at });
        self.start_was_cut_short =
            self.phase.start().is_some() && matches!(phase, Phase::Paused | Phase::Ended(_));
        self.lived = self.lived_at(at);
        (self.phase, self.state_since, self.detail) = (phase, at, None);
        self.placement.waits_for.clear();
    }
}
