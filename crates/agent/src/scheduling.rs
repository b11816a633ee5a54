//! Lets the agent answer promptly in a sandbox whose CPUs are busy.

use std::{fs::File, time::Duration};

use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};

use crate::clock::TICK;

const SLICE: Duration = Duration::from_micros(100);
/// This is longer than the usual wait for the CPU quota, which is renewed every 100 ms.
const WATCHDOG_MARGIN: Duration = Duration::from_millis(150);

/// Restarts the watchdog timer. If it expires before the next tick, the backend frees CPU time for
/// the agent.
pub(crate) fn arm_watchdog(watchdog: &File) {
    let it_value = Timespec::try_from(TICK + WATCHDOG_MARGIN).unwrap_or_default();
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    let _ = timerfd_settime(watchdog, TimerfdTimerFlags::empty(), &once);
}

/// Since Linux 6.12, a task that asks for short time slices is scheduled sooner, though it gets no
/// more time in total. Older kernels ignore the request. Commands inherit neither this setting nor
/// a priority that the backend has raised.
#[expect(unsafe_code)]
pub(crate) fn request_short_time_slices() {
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
