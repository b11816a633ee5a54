//! The agent's signal handlers. Linux gives PID 1 only the signals that it has a handler for.
//! gVisor also delivers the others, with their default action.

use std::{
    ffi::c_void,
    mem, ptr,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use sandgate_link::calls::shortage_signal;

static RECEIVED: [AtomicU32; 32] = [const { AtomicU32::new(0) }; 32];

/// Returns how often this signal has been sent from outside the sandbox.
pub(crate) fn received(signal: i32) -> u32 {
    RECEIVED[signal as usize].load(Relaxed)
}

/// Installs the handlers. `SIGTERM` lets a container runtime end the sandbox without waiting for
/// its grace period. Signals from inside the sandbox are ignored, so a workload's `kill 1` is
/// harmless.
#[expect(unsafe_code)]
pub(crate) fn listen() {
    extern "C" fn on_signal(signal: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a valid `info`, and `_exit` may be called in a handler.
        unsafe {
            // The sender's PID is 0 if the sender is outside the agent's PID namespace.
            match ((*info).si_pid(), signal) {
                (0, libc::SIGTERM) => libc::_exit(128 + signal),
                (0, _) => _ = RECEIVED[signal as usize].fetch_add(1, Relaxed),
                _ => {}
            }
        }
    }
    if std::process::id() != 1 {
        return;
    }
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the shape that SA_SIGINFO asks for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        let used = [libc::SIGTERM, shortage_signal::DISK, shortage_signal::PIDS];
        let fatal_on_gvisor = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT];
        for signal in used.into_iter().chain(fatal_on_gvisor) {
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
}
