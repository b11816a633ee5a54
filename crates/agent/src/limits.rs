//! Decides whose fault an ending is.
//!
//! A trainer turns exit codes into rewards. So a command that meets one of its sandbox's own limits gets a
//! result that says so, and one that ran while the machine was out of something gets no result at all.

use std::{fs::File, io, os::unix::fs::FileExt};

use rustix::fs::StatVfsMountFlags;
use sandgate_link::{
    Refusal, RefusalKind,
    calls::{Ending, exit_status, shortage_signal},
};

use crate::{disk::Disk, oom::OomCounter, options::Options, signals};

/// With less than this left, something may just have been refused. A failed command frees a little.
const LEAST_BYTES: u64 = 1 << 20;
const LEAST_INODES: u64 = 8;
const LEAST_PIDS: u64 = 16;

pub(crate) struct Limits {
    pub disk: Disk,
    oom: OomCounter,
    shares_machine: bool,
    /// How many processes all sandboxes on the machine have, and may have.
    all_pids: Option<(File, File)>,
}

/// How things stood when a command began.
#[derive(Clone, Copy)]
pub(crate) struct Baseline {
    oom_kills: u64,
    /// For each of [`Shortage::ALL`]: whether there was one, and how often the backend had reported one.
    shortages: [(bool, u32); 2],
}

#[derive(Clone, Copy)]
enum Shortage {
    Disk,
    Pids,
}

impl Shortage {
    const ALL: [Self; 2] = [Self::Disk, Self::Pids];

    fn reports(self) -> u32 {
        signals::received(match self {
            Self::Disk => shortage_signal::DISK,
            Self::Pids => shortage_signal::PIDS,
        })
    }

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
            all_pids: options.all_pids.take().zip(options.all_pids_max.take()),
        })
    }

    pub(crate) fn baseline(&self) -> Baseline {
        let shortages =
            Shortage::ALL.map(|shortage| (self.is_out_of(shortage), shortage.reports()));
        Baseline { oom_kills: self.oom.kills(), shortages }
    }

    /// Refines the ending of a command that began at `before`, or withholds it.
    pub(crate) fn judge(&self, ending: Ending, before: Baseline) -> Result<Ending, Refusal> {
        let now = self.baseline();
        self.end_sandbox_if_machine_made(now.oom_kills);
        for (index, shortage) in Shortage::ALL.into_iter().enumerate() {
            let ((was_out, old_reports), (is_out, reports)) =
                (before.shortages[index], now.shortages[index]);
            if was_out || is_out || reports != old_reports {
                return Err(shortage.refusal("the command ran but its result is withheld"));
            }
        }
        // A shell reports a child's signal as 128 plus its number.
        let killed_by =
            |signal| [Ending::Signaled(signal), Ending::Exited(128 + signal)].contains(&ending);
        Ok(if killed_by(libc::SIGKILL) && now.oom_kills > before.oom_kills {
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
        if self.is_out_of(Shortage::Pids) {
            return Shortage::Pids.refusal("the command could not start");
        }
        let message = format!("the sandbox is at its limit of processes or memory: {error}");
        Refusal::new(RefusalKind::Exhausted, message)
    }

    /// Any later result could depend on the process that is gone, such as a server that the task needs.
    pub(crate) fn end_sandbox_if_a_process_was_lost(&self) {
        self.end_sandbox_if_machine_made(self.oom.kills());
    }

    fn end_sandbox_if_machine_made(&self, oom_kills: u64) {
        if self.oom.machine_is_at_fault(oom_kills) {
            std::process::exit(exit_status::MACHINE_OUT_OF_MEMORY);
        }
    }

    fn is_out_of(&self, shortage: Shortage) -> bool {
        match shortage {
            Shortage::Disk => {
                self.shares_machine
                    && rustix::fs::statvfs("/").is_ok_and(|disk| {
                        let is_writable = !disk.f_flag.contains(StatVfsMountFlags::RDONLY);
                        // A file system without a size, or without a count of inodes, reports totals of 0.
                        let no_bytes = disk.f_blocks > 0
                            && disk.f_bavail.saturating_mul(disk.f_frsize) < LEAST_BYTES;
                        is_writable
                            && (no_bytes || (disk.f_files > 0 && disk.f_favail < LEAST_INODES))
                    })
            }
            Shortage::Pids => {
                let counts =
                    self.all_pids.as_ref().and_then(|(used, most)| number(used).zip(number(most)));
                counts.is_some_and(|(used, most)| used + LEAST_PIDS > most)
            }
        }
    }
}

fn number(file: &File) -> Option<u64> {
    let mut buffer = [0; 24];
    let length = file.read_at(&mut buffer, 0).ok()?;
    str::from_utf8(&buffer[..length]).ok()?.trim().parse().ok()
}
