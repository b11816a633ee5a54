//! Lets a container runtime end the sandbox at once, without waiting out its grace period.

use std::{ffi::c_void, mem, ptr};

/// PID 1 gets only the signals that it has a handler for. This one heeds no sender inside the
/// sandbox, so a workload's `kill 1` stays harmless.
#[expect(unsafe_code)]
pub(crate) fn obey_the_runtime() {
    extern "C" fn on_term(signal: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a valid `info`, and `_exit` may be called in a handler.
        unsafe {
            // A sender outside our PID namespace has no PID in it.
            if (*info).si_pid() == 0 {
                libc::_exit(128 + signal);
            }
        }
    }
    if std::process::id() != 1 {
        return;
    }
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the shape that SA_SIGINFO asks for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_term as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        libc::sigaction(libc::SIGTERM, &action, ptr::null_mut());
    }
}
