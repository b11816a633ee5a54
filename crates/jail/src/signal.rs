//! Pausing without a freezer.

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

use crate::namespaces::{self, Side};

/// Signals the sandbox whose first process is `init`, and every other process in it.
pub(crate) fn everybody(init: i32, signal: Signal) -> Result<()> {
    let init = pidfd_open(Pid::from_raw(init).context("no such process")?, PidfdFlags::empty())?;
    pidfd_send_signal(&init, signal)?;
    let namespaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::PROCESS_ID;
    move_into_thread_name_spaces(init.as_fd(), namespaces).context("cannot enter the sandbox")?;
    // The workload must not get hold of the child, which sees the machine's files.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    match namespaces::fork(UnshareFlags::empty(), None)? {
        Side::Parent(child) => ensure!(child.wait()? == 0, "cannot signal the sandbox's processes"),
        // Group 1 means all of the PID namespace but its init and the sender, and no fork slips past it.
        Side::Child(_) => match kill_process_group(Pid::INIT, signal) {
            Ok(()) | Err(Errno::SRCH) => {}
            Err(error) => return Err(error.into()),
        },
    }
    Ok(())
}
