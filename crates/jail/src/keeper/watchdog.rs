//! Keeps the agent running under a fork bomb, so that timeouts fire.
//!
//! Two things can stall it. Time in the kernel runs past the sandbox's CPU quota and is paid back later,
//! and that debt can grow without end; setting the quota anew cancels it. And at the memory limit the agent
//! queues behind thousands of processes, which the kernel kills one by one; so we kill them all.

use std::{
    fs, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use rustix::time::{Timespec, timerfd_gettime};
use sandgate_jail::{Cgroup, Processes};

/// Each time also grants one more period's quota, so the sandbox gets twice its CPUs at most.
const RESET_EVERY: Duration = Duration::from_millis(100);
/// How many resets follow once the agent runs again.
const RESETS: u32 = 30;
const LOOK_AT_FROZEN_EVERY: Duration = Duration::from_secs(5);
/// So many kills for memory, after the agent was late, show that single kills do not help.
const FUTILE_KILLS: u64 = 8;

pub(super) struct Watchdog<'a> {
    /// The agent winds it up regularly, so it expires only if the agent is late.
    timer: OwnedFd,
    cgroup: Option<&'a Cgroup>,
    processes: Processes,
    /// At the time when the agent was late.
    oom_kills: u64,
    resets_left: u32,
    next_reset: Instant,
}

impl<'a> Watchdog<'a> {
    pub(super) fn new(timer: OwnedFd, cgroup: Option<&'a Cgroup>, processes: Processes) -> Self {
        Self { timer, cgroup, processes, oom_kills: 0, resets_left: 0, next_reset: Instant::now() }
    }

    /// How long it is until [`Self::act`] is due, even if the timer does not expire.
    pub(super) fn wait(&self) -> Option<Duration> {
        (self.resets_left > 0).then(|| self.next_reset.saturating_duration_since(Instant::now()))
    }

    pub(super) fn act(&mut self, timer_expired: bool) {
        let is_late = timer_expired && rustix::io::read(&self.timer, &mut [0; 8]).is_ok();
        let Some(cgroup) = self.cgroup else { return };
        if is_late && self.resets_left == 0 {
            (self.oom_kills, self.resets_left) = (cgroup.oom_kills(), RESETS);
        }
        if self.wait() != Some(Duration::ZERO) {
            return;
        }
        // The timer expires only once, and stays off until the agent runs.
        if timerfd_gettime(&self.timer).is_ok_and(|timer| timer.it_value == Timespec::default()) {
            self.resets_left = RESETS;
        }
        // A frozen agent is late too.
        if cgroup.is_freezing() {
            self.next_reset = Instant::now() + LOOK_AT_FROZEN_EVERY;
            return;
        }
        if cgroup.oom_kills() >= self.oom_kills + FUTILE_KILLS {
            self.processes.kill_workload();
            self.oom_kills = cgroup.oom_kills();
        }
        // It fails where CPU is not limited.
        reset_quota(cgroup).ok();
        (self.resets_left, self.next_reset) = (self.resets_left - 1, Instant::now() + RESET_EVERY);
    }
}

impl AsFd for Watchdog<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}

fn reset_quota(cgroup: &Cgroup) -> io::Result<()> {
    let file = match cgroup {
        Cgroup::V1 { cpu, .. } => cpu.join("cpu.cfs_quota_us"),
        Cgroup::V2(folder) => folder.join("cpu.max"),
    };
    fs::write(&file, fs::read(&file)?)
}
