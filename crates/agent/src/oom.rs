//! The kernel's kills for lack of memory, and whose memory it was: the sandbox's or the machine's.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sandgate_jail::number_after;

use crate::options::Options;

/// The longest that a kill comes after the event that caused it.
const KILL_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct OomCounter {
    /// Has the line `oom_kill N`.
    file: Option<File>,
    own_limit: OwnLimit,
    seen: Mutex<Seen>,
}

#[derive(Clone, Copy)]
pub(crate) struct OomCounts {
    pub kills: u64,
    /// How often the sandbox has reached its own limit. Only cgroup v2 reports this here.
    events: u64,
}

/// How to learn that the sandbox has reached its own limit.
enum OwnLimit {
    /// The machine is the sandbox's alone, or nothing can be learned. Every kill is then the sandbox's.
    Assumed,
    /// Version 2 counts such events beside the kills.
    InCounter,
    /// Version 1 tells a cgroup of its own events and of those above it. `outer` has only the latter.
    Events { all: File, outer: File },
    /// In a pod the limit that is reached may be the pod's, which is out of sight. So this cgroup's
    /// highest use decides.
    Peak(PathBuf),
}

#[derive(Default)]
struct Seen {
    all_events: u64,
    outer_events: u64,
    own_events: u64,
    /// When a new event of the sandbox's own was last noticed, until its kill must have been counted.
    own_event_at: Option<Instant>,
    explained_kills: u64,
}

impl OomCounter {
    pub(crate) fn open(options: &mut Options) -> Self {
        let (file, own_limit) = match (options.oom_counter.take(), options.oom_events.take()) {
            (Some(file), Some(all)) => {
                let outer = options.outer_oom_events.take();
                (
                    Some(file),
                    outer.map_or(OwnLimit::Assumed, |outer| OwnLimit::Events { all, outer }),
                )
            }
            (Some(file), None) => (Some(file), OwnLimit::InCounter),
            (None, _) => match own_cgroups_counter() {
                Some((file, folder)) if options.shares_machine() => {
                    (Some(file), OwnLimit::Peak(folder))
                }
                found => (found.map(|(file, _)| file), OwnLimit::Assumed),
            },
        };
        Self { file, own_limit, seen: Mutex::default() }
    }

    pub(crate) fn read(&self) -> OomCounts {
        let mut buffer = [0; 512];
        let length = self.file.as_ref().and_then(|file| file.read_at(&mut buffer, 0).ok());
        let text = String::from_utf8_lossy(&buffer[..length.unwrap_or(0)]);
        let count = |name| number_after(&text, name).unwrap_or(0);
        OomCounts { kills: count("oom_kill"), events: count("oom") }
    }

    /// Whether one of these `kills` was for the machine's sake.
    pub(crate) fn machine_is_at_fault(&self, OomCounts { kills, events }: OomCounts) -> bool {
        let mut seen = self.seen.lock();
        let own_events = match &self.own_limit {
            _ if kills == 0 => return false,
            OwnLimit::Assumed => return false,
            OwnLimit::Peak(folder) => return stayed_below_limit(folder) == Some(true),
            OwnLimit::InCounter => events,
            OwnLimit::Events { all, outer } => {
                // In this order, an event between the two reads can only be taken for the sandbox's own.
                seen.outer_events += new_events(outer);
                seen.all_events += new_events(all);
                seen.all_events.saturating_sub(seen.outer_events)
            }
        };
        seen.has_unexplained_kill(kills, own_events, Instant::now())
    }
}

impl Seen {
    /// A kill at the sandbox's own limit comes soon after an event. Several kills can share one.
    fn has_unexplained_kill(&mut self, kills: u64, own_events: u64, now: Instant) -> bool {
        if own_events > self.own_events {
            (self.own_events, self.own_event_at) = (own_events, Some(now));
        }
        if self.own_event_at.is_some() {
            self.explained_kills = kills;
        }
        self.own_event_at.take_if(|at| now - *at > KILL_DELAY);
        kills > self.explained_kills
    }
}

fn new_events(mut events: &File) -> u64 {
    let mut count = [0; 8];
    events.read_exact(&mut count).map_or(0, |()| u64::from_ne_bytes(count))
}

/// Leaves a margin for what else is in the pod. `None` without a limit, or a kernel that keeps the peak.
fn stayed_below_limit(folder: &Path) -> Option<bool> {
    let number = |names: [&str; 2]| {
        names
            .iter()
            .find_map(|name| fs::read_to_string(folder.join(name)).ok()?.trim().parse::<u64>().ok())
    };
    let peak = number(["memory.peak", "memory.max_usage_in_bytes"])?;
    let limit = number(["memory.max", "memory.limit_in_bytes"])?;
    Some(peak < limit / 4 * 3)
}

fn own_cgroups_counter() -> Option<(File, PathBuf)> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let versions = [
        (":memory:", "/sys/fs/cgroup/memory", "memory.oom_control"),
        ("0::", "/sys/fs/cgroup", "memory.events"),
    ];
    versions.into_iter().find_map(|(marker, mount, file)| {
        let (_, path) = memberships.lines().find_map(|line| line.split_once(marker))?;
        // A container has either the whole tree mounted or only its own group.
        let open = |path| {
            let folder = PathBuf::from(format!("{mount}{path}"));
            Some((File::open(folder.join(file)).ok()?, folder))
        };
        open(path).or_else(|| open(""))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_explains_only_the_kills_soon_after_it() {
        let (mut seen, now) = (Seen::default(), Instant::now());
        assert!(!seen.has_unexplained_kill(3, 1, now));
        assert!(!seen.has_unexplained_kill(4, 1, now + 2 * KILL_DELAY));
        assert!(seen.has_unexplained_kill(5, 1, now + 2 * KILL_DELAY));
        assert!(Seen::default().has_unexplained_kill(1, 0, now));
    }
}
