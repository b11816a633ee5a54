//! Decides whose fault an ending is.
//!
//! A trainer turns exit codes into rewards. So a command that meets one of its sandbox's own limits gets a
//! result that says so, and one that ran while the machine was out of something gets no result at all.

use std::io;

use rustix::fs::StatVfsMountFlags;
use sandgate_jail::Supply;
use sandgate_link::{
    Refusal, RefusalKind,
    calls::{Ending, exit_status, shortage_signal},
};

use crate::{
    disk::Disk,
    oom::{OomCounter, OomCounts},
    options::Options,
    pids::Pids,
    signals,
};

pub(crate) struct Limits {
    pub disk: Disk,
    oom: OomCounter,
    shares_machine: bool,
    pids: Pids,
}

/// How things stood when a command began.
#[derive(Clone, Copy)]
pub(crate) struct Baseline {
    oom: OomCounts,
    /// For each of [`Shortage::ALL`]: whether there was one, and how often one had been reported.
    shortages: [(bool, u64); 2],
}

#[derive(Clone, Copy)]
enum Shortage {
    Disk,
    Pids,
}

impl Shortage {
    const ALL: [Self; 2] = [Self::Disk, Self::Pids];

    fn refusal(self, consequence: &str) -> Refusal {
        let cause = match self {
            Self::Disk => "the machine's disk was full",
            Self::Pids => "the machine was out of process ids",
        };
        Refusal::new(RefusalKind::MachineShortage, format!("{cause}, so {consequence}"))
    }
}

impl Limits {
    pub(crate) fn new(options: &mut Options) -> io::Result<Self> {
        Ok(Self {
            disk: Disk::new(options.keeper.take())?,
            oom: OomCounter::open(options),
            shares_machine: options.shares_machine(),
            pids: Pids::open(options),
        })
    }

    pub(crate) fn baseline(&self) -> Baseline {
        let shortages =
            Shortage::ALL.map(|shortage| (self.is_out_of(shortage), self.reports(shortage)));
        Baseline { oom: self.oom.read(), shortages }
    }

    /// Refines the ending of a command that began at `before`, or withholds it.
    pub(crate) fn judge(&self, ending: Ending, before: Baseline) -> Result<Ending, Refusal> {
        let now = self.baseline();
        self.end_sandbox_if_machine_made(now.oom);
        for (index, shortage) in Shortage::ALL.into_iter().enumerate() {
            let ((was_out, old_reports), (is_out, reports)) =
                (before.shortages[index], now.shortages[index]);
            if was_out || is_out || reports > old_reports {
                return Err(shortage.refusal("the command ran but its result is withheld"));
            }
        }
        // A shell reports a child's signal as 128 plus its number.
        let killed_by =
            |signal| [Ending::Signaled(signal), Ending::Exited(128 + signal)].contains(&ending);
        Ok(if killed_by(libc::SIGKILL) && now.oom.kills > before.oom.kills {
            Ending::OutOfMemory
        } else if (killed_by(libc::SIGXFSZ) || killed_by(libc::SIGKILL))
            && self.disk.is_over_limit()
        {
            Ending::OutOfDisk
        } else {
            ending
        })
    }

    /// Why no process could be made.
    pub(crate) fn explain_failed_fork(&self, error: io::Error) -> Refusal {
        if self.is_out_of(Shortage::Pids) || self.pids.machine_has_refused() {
            return Shortage::Pids.refusal("the command could not start");
        }
        let message = format!("the sandbox is at its limit of processes or memory: {error}");
        Refusal::new(RefusalKind::Exhausted, message)
    }

    /// Any later result could depend on the process that is gone, such as a server that the task needs.
    pub(crate) fn end_sandbox_if_a_process_was_lost(&self) {
        self.end_sandbox_if_machine_made(self.oom.read());
    }

    fn end_sandbox_if_machine_made(&self, counts: OomCounts) {
        if self.oom.machine_is_at_fault(counts) {
            std::process::exit(exit_status::MACHINE_OUT_OF_MEMORY);
        }
    }

    fn reports(&self, shortage: Shortage) -> u64 {
        match shortage {
            Shortage::Disk => signals::received(shortage_signal::DISK).into(),
            Shortage::Pids => {
                u64::from(signals::received(shortage_signal::PIDS)) + self.pids.refusals()
            }
        }
    }

    fn is_out_of(&self, shortage: Shortage) -> bool {
        match shortage {
            Shortage::Disk => {
                self.shares_machine
                    && rustix::fs::statvfs("/").is_ok_and(|disk| {
                        !disk.f_flag.contains(StatVfsMountFlags::RDONLY)
                            && Supply::of_file_system(&disk).any(Supply::is_exhausted)
                    })
            }
            Shortage::Pids => self.pids.are_used_up(),
        }
    }
}
