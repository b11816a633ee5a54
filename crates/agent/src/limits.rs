//! Decides whether the sandbox's own limits or a shortage on the machine affected a command.
//!
//! Training code turns exit codes into rewards. So if a command hits one of its sandbox's limits,
//! its result says so. If the machine ran out of a resource while the command ran, the result is
//! withheld.

use std::io;

use rustix::fs::StatVfsMountFlags;
use sandgate_jail::ResourceLevel;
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

/// The counters and shortages at the start of a command.
#[derive(Clone, Copy)]
pub(crate) struct Baseline {
    oom: OomCounts,
    /// For each of [`Shortage::ALL`]: whether the shortage existed, and how often it had been
    /// reported.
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

    /// Attributes a command's ending to the memory or disk limit where that applies. Refuses if the
    /// machine had a shortage at any time since `before`.
    pub(crate) fn classify_ending(
        &self,
        ending: Ending,
        before: Baseline,
    ) -> Result<Ending, Refusal> {
        let now = self.baseline();
        self.exit_if_machine_caused_kills(now.oom);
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

    /// Returns the refusal for a failed fork, which blames either the machine or the sandbox's own
    /// limit.
    pub(crate) fn explain_failed_fork(&self, error: io::Error) -> Refusal {
        if self.is_out_of(Shortage::Pids) || self.pids.machine_has_refused() {
            return Shortage::Pids.refusal("the command could not start");
        }
        let message = format!("the sandbox is at its limit of processes or memory: {error}");
        Refusal::new(RefusalKind::Exhausted, message)
    }

    /// Ends the sandbox if the machine's lack of memory has killed any of its processes. Any later
    /// result could depend on that process, which may be a server that the task needs.
    pub(crate) fn exit_on_machine_oom(&self) {
        self.exit_if_machine_caused_kills(self.oom.read());
    }

    fn exit_if_machine_caused_kills(&self, counts: OomCounts) {
        if self.oom.machine_caused_a_kill(counts) {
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
                            && ResourceLevel::of_file_system(&disk).any(ResourceLevel::is_exhausted)
                    })
            }
            Shortage::Pids => self.pids.are_used_up(),
        }
    }
}
