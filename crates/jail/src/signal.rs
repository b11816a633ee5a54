//! Pauses and resumes a sandbox with signals, where there is no cgroup freezer.

use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use rustix::{
    io::Errno,
    process::{
        DumpableBehavior, Pid, PidfdFlags, Signal, kill_process_group, pidfd_open,
        pidfd_send_signal, set_dumpable_behavior,
    },
    thread::{ThreadNameSpaceType, UnshareFlags, move_into_thread_name_spaces},
};

use crate::namespaces::{self, ForkResult};

/// Signals every process in the sandbox whose first process is `init`, including `init`.
pub(crate) fn signal_all(init: i32, signal: Signal) -> Result<()> {
    let init = pidfd_open(Pid::from_raw(init).context("no such process")?, PidfdFlags::empty())?;
    pidfd_send_signal(&init, signal)?;
    let namespaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::PROCESS_ID;
    move_into_thread_name_spaces(init.as_fd(), namespaces).context("cannot enter the sandbox")?;
    // The child can see the machine's files, so the workload must not be able to trace it.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    match namespaces::fork(UnshareFlags::empty(), None)? {
        ForkResult::Parent(child) => {
            ensure!(child.wait()? == 0, "cannot signal the sandbox's processes")
        }
        // This is `kill(-1)`. It signals the whole PID namespace except its init and the sender,
        // and misses no concurrent fork.
        ForkResult::Child(_) => match kill_process_group(Pid::INIT, signal) {
            Ok(()) | Err(Errno::SRCH) => {}
            Err(error) => return Err(error.into()),
        },
    }
    Ok(())
}
