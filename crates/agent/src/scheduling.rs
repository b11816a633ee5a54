//! Lets the agent answer promptly in a sandbox whose CPUs are busy.

use std::{fs::File, time::Duration};

use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};

use crate::clock::TICK;

const SLICE: Duration = Duration::from_micros(100);
/// Longer than the usual wait for a CPU quota, which is renewed every 100 ms.
const LATE: Duration = Duration::from_millis(150);

/// If this timer expires before the next tick, the backend gets the agent some CPU time.
pub(crate) fn wind_up(watchdog: &File) {
    let it_value = Timespec::try_from(TICK + LATE).unwrap_or_default();
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    let _ = timerfd_settime(watchdog, TimerfdTimerFlags::empty(), &once);
}

/// Since Linux 6.12, a task that asks for short turns gets them sooner, though no more time in all.
/// Elsewhere that does nothing. Commands inherit neither this nor a priority that the backend has raised.
#[expect(unsafe_code)]
pub(crate) fn ask_for_short_turns() {
    // SAFETY: the attributes are plain numbers, and the kernel is told their size.
    unsafe {
        let mut own: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut own, size_of_val(&own), 0) == 0 {
            if own.sched_policy == libc::SCHED_OTHER as u32 {
                own.sched_runtime = SLICE.as_nanos() as u64;
            }
            own.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const own, 0);
        }
    }
}
