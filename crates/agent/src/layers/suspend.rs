//! Stops the sandbox's processes for a moment, with signals.

use std::{
    collections::HashSet,
    thread::sleep,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use rustix::process::{Pid, Signal, getpid, kill_process};
use sandgate_jail::Processes;

/// How long to wait for all processes to stop. One that is inside a slow system call stops late.
const PATIENCE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_micros(200);

/// Keeps one snapshot from continuing the processes while another needs them stopped.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// The processes continue when this is dropped.
pub(super) struct Suspension {
    /// Parents come before their children.
    stopped: Vec<Pid>,
    pub all: HashSet<i32>,
    _exclusive: MutexGuard<'static, ()>,
}

impl Suspension {
    /// Blocks. A parent is stopped before its children and continued after them, so that a shell does
    /// not see its job stop.
    pub(super) fn begin() -> Self {
        let mut this =
            Self { stopped: Vec::new(), all: HashSet::new(), _exclusive: ONE_AT_A_TIME.lock() };
        let deadline = Instant::now() + PATIENCE;
        // Orphans change parents during a scan, so it is repeated until it finds no new process.
        loop {
            let known = this.all.len();
            for pid in Processes::of(getpid().as_raw_pid()).iter().skip(1) {
                if this.all.insert(pid) && is_running(pid) {
                    this.stop(pid, deadline);
                }
            }
            if this.all.len() == known || Instant::now() > deadline {
                return this;
            }
        }
    }

    fn stop(&mut self, pid: i32, deadline: Instant) {
        let signalled = Pid::from_raw(pid).filter(|pid| kill_process(*pid, Signal::STOP).is_ok());
        self.stopped.extend(signalled);
        while signalled.is_some() && is_running(pid) && Instant::now() < deadline {
            sleep(POLL);
        }
    }
}

impl Drop for Suspension {
    fn drop(&mut self) {
        for pid in self.stopped.iter().rev() {
            let _ = kill_process(*pid, Signal::CONT);
        }
    }
}

fn is_running(pid: i32) -> bool {
    let status = Processes::read(pid, "stat");
    status.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['T', 't', 'Z', 'X']))
}
