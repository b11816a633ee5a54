//! The counters by which the agent tells the sandbox's own limits from the machine's.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use rustix::event::{EventfdFlags, eventfd};
use sandgate_jail::Cgroup;

/// Each comes with the agent's flag for it.
pub(super) fn open(own: &Cgroup) -> io::Result<Vec<(&'static str, OwnedFd)>> {
    // The cgroup above holds all sandboxes.
    let of_all = |file| File::open(own.pids_folder().with_file_name(file)).map(OwnedFd::from);
    let mut counters = vec![
        ("--oom-counter-fd", File::open(own.oom_counter())?.into()),
        ("--all-pids-fd", of_all("pids.current")?),
        ("--all-pids-max-fd", of_all("pids.max")?),
    ];
    counters.extend(of_all("pids.events.local").map(|events| ("--all-pids-events-fd", events)));
    if let Cgroup::V1 { memory, .. } = own {
        counters.push(("--oom-events-fd", oom_events(memory)?));
        counters.push(("--outer-oom-events-fd", oom_events(memory.parent().unwrap_or(memory))?));
    }
    Ok(counters)
}

/// Counts the times that this cgroup of version 1, or one above it, runs out of memory.
fn oom_events(folder: &Path) -> io::Result<OwnedFd> {
    let events = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let subject = File::open(folder.join("memory.oom_control"))?;
    let request = format!("{} {}", events.as_raw_fd(), subject.as_raw_fd());
    fs::write(folder.join("cgroup.event_control"), request)?;
    Ok(events)
}
