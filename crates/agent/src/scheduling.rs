//! Lets the agent answer promptly in a sandbox whose CPUs are busy.

use std::time::Duration;

const SLICE: Duration = Duration::from_micros(100);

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
