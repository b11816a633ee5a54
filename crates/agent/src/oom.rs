//! Counts out-of-memory (OOM) kills, and decides whether the sandbox's own limit or the machine
//! caused them.
//!
//! An OOM event is the moment at which a cgroup reaches its memory limit. A kill that follows no
//! event at the sandbox's own limit is blamed on the machine.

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

/// The longest delay between an OOM event and the kill that it causes.
const KILL_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct OomCounter {
    /// The cgroup file that has the line `oom_kill N`.
    file: Option<File>,
    own_limit: OwnLimit,
    history: Mutex<OomHistory>,
}

#[derive(Clone, Copy)]
pub(crate) struct OomCounts {
    pub kills: u64,
    /// How often the sandbox has reached its own limit. Only cgroup v2 reports this here.
    events: u64,
}

/// How to learn that the sandbox has reached its own limit.
enum OwnLimit {
    /// The sandbox has the machine to itself, or there is no way to tell. Every kill is then
    /// attributed to the sandbox.
    Unknown,
    /// Cgroup v2 counts the events in the same file as the kills.
    InCounter,
    /// Cgroup v1 notifies a cgroup of its own events and those of its ancestors. `all` counts both
    /// kinds, and `outer` counts only the ancestors' events.
    Events { all: File, outer: File },
    /// In a pod, the limit that was reached may be the pod's, whose cgroup is not visible. So the
    /// peak usage of the cgroup in this folder is compared with its limit.
    PeakUsage(PathBuf),
}

#[derive(Default)]
struct OomHistory {
    all_events: u64,
    outer_events: u64,
    own_events: u64,
    /// When the sandbox's latest own event was noticed. It is cleared after `KILL_DELAY`.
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
                    outer.map_or(OwnLimit::Unknown, |outer| OwnLimit::Events { all, outer }),
                )
            }
            (Some(file), None) => (Some(file), OwnLimit::InCounter),
            (None, _) => match own_cgroups_counter() {
                Some((file, folder)) if options.shares_machine() => {
                    (Some(file), OwnLimit::PeakUsage(folder))
                }
                found => (found.map(|(file, _)| file), OwnLimit::Unknown),
            },
        };
        Self { file, own_limit, history: Mutex::default() }
    }

    pub(crate) fn read(&self) -> OomCounts {
        let mut buffer = [0; 512];
        let length = self.file.as_ref().and_then(|file| file.read_at(&mut buffer, 0).ok());
        let text = String::from_utf8_lossy(&buffer[..length.unwrap_or(0)]);
        let count = |name| number_after(&text, name).unwrap_or(0);
        OomCounts { kills: count("oom_kill"), events: count("oom") }
    }

    /// Returns whether any of the kills so far was caused by the machine's lack of memory.
    pub(crate) fn machine_caused_a_kill(&self, OomCounts { kills, events }: OomCounts) -> bool {
        let mut history = self.history.lock();
        let own_events = match &self.own_limit {
            _ if kills == 0 => return false,
            OwnLimit::Unknown => return false,
            OwnLimit::PeakUsage(folder) => return stayed_below_limit(folder) == Some(true),
            OwnLimit::InCounter => events,
            OwnLimit::Events { all, outer } => {
                // In this order, an event between the two reads is attributed to the sandbox, never
                // to the machine.
                history.outer_events += new_events(outer);
                history.all_events += new_events(all);
                history.all_events.saturating_sub(history.outer_events)
            }
        };
        history.has_unexplained_kill(kills, own_events, Instant::now())
    }
}

impl OomHistory {
    /// An event at the sandbox's own limit explains all kills that follow within `KILL_DELAY`.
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

/// The comparison leaves a margin for the rest of the pod. Returns `None` if there is no limit, or
/// if the kernel does not record the peak.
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
        // A container has either the whole cgroup tree mounted, or only its own cgroup.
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
        let (mut history, now) = (OomHistory::default(), Instant::now());
        assert!(!history.has_unexplained_kill(3, 1, now));
        assert!(!history.has_unexplained_kill(4, 1, now + 2 * KILL_DELAY));
        assert!(history.has_unexplained_kill(5, 1, now + 2 * KILL_DELAY));
        assert!(OomHistory::default().has_unexplained_kill(1, 0, now));
    }
}
