//! Opens the cgroup counters with which the agent distinguishes the sandbox's own limits from the
//! machine's.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use rustix::event::{EventfdFlags, eventfd};
use sandgate_jail::Cgroup;

/// Returns each descriptor with the command-line flag that passes it to the agent.
pub(super) fn open(own: &Cgroup) -> io::Result<Vec<(&'static str, OwnedFd)>> {
    // The parent cgroup contains all sandboxes.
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

/// Returns an eventfd that counts how often this v1 cgroup or one of its ancestors runs out of
/// memory.
fn oom_events(folder: &Path) -> io::Result<OwnedFd> {
    let events = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let subject = File::open(folder.join("memory.oom_control"))?;
    let request = format!("{} {}", events.as_raw_fd(), subject.as_raw_fd());
    fs::write(folder.join("cgroup.event_control"), request)?;
    Ok(events)
}
