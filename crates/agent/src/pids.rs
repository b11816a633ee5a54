//! Detects when a fork fails because of the machine's process limit rather than the sandbox's.

use std::{fs::File, os::unix::fs::FileExt};

use sandgate_jail::{Resource, ResourceLevel};

use crate::options::Options;

/// The open files of two cgroups. `all` is the parent cgroup of all sandboxes, and `own` is this
/// sandbox's.
#[derive(Default)]
pub(crate) struct Pids {
    all_current: Option<File>,
    all_max: Option<File>,
    /// From Linux 6.11, cgroup v2 counts a refused fork only in the cgroup whose limit was reached.
    all_refusals: Option<File>,
    /// Older kernels and cgroup v1 count a refused fork in the cgroup of the process that forked.
    own_refusals: Option<File>,
    own_folder: &'static str,
}

impl Pids {
    pub(crate) fn open(options: &mut Options) -> Self {
        if options.all_pids.is_none() {
            return Self::default();
        }
        let events = |folder| Some((File::open(format!("{folder}/pids.events")).ok()?, folder));
        let own = ["/sys/fs/cgroup/pids", "/sys/fs/cgroup"].into_iter().find_map(events);
        let (own_refusals, own_folder) = own.unzip();
        Self {
            all_current: options.all_pids.take(),
            all_max: options.all_pids_max.take(),
            all_refusals: options.all_pids_events.take(),
            own_refusals,
            own_folder: own_folder.unwrap_or_default(),
        }
    }

    pub(crate) fn are_used_up(&self) -> bool {
        let counts = number(&self.all_current).zip(number(&self.all_max));
        counts.is_some_and(|(used, total)| {
            ResourceLevel { resource: Resource::Pids, total, free: total.saturating_sub(used) }
                .is_exhausted()
        })
    }

    /// Returns a count that rises whenever the machine refuses one of the sandbox's forks.
    pub(crate) fn refusals(&self) -> u64 {
        self.refusals_below_own_limit().unwrap_or(0) + number(&self.all_refusals).unwrap_or(0)
    }

    /// Whether forks have failed although the sandbox has never reached its own limit.
    pub(crate) fn machine_has_refused(&self) -> bool {
        self.refusals_below_own_limit().is_some()
    }

    fn refusals_below_own_limit(&self) -> Option<u64> {
        number(&self.own_refusals).filter(|count| *count > 0 && self.stayed_below_own_limit())
    }

    fn stayed_below_own_limit(&self) -> bool {
        let read = |file| number(&File::open(format!("{}/{file}", self.own_folder)).ok());
        read("pids.peak").zip(read("pids.max")).is_some_and(|(peak, most)| peak < most)
    }
}

/// Parses the last word of the file as a number.
fn number(file: &Option<File>) -> Option<u64> {
    let mut buffer = [0; 32];
    let length = file.as_ref()?.read_at(&mut buffer, 0).ok()?;
    str::from_utf8(&buffer[..length]).ok()?.split_whitespace().next_back()?.parse().ok()
}
