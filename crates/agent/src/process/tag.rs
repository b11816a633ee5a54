//! Tags all the processes of one command, without cgroups or capabilities.
//!
//! The tag is stored as the soft limit on file locks. Linux no longer enforces that limit, and it
//! is inherited through `setsid`, double forks, `env -i` and `su`. gVisor refuses to set it, so there
//! the tag is the soft limit on resident memory, which is not enforced either. That is the second
//! choice because scripts are more likely to change it.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::Read,
    sync::LazyLock,
};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::random::random;

/// A command with this many processes may be forking faster than they can be killed.
const FORK_BOMB_THRESHOLD: usize = 32;

static RESOURCE: LazyLock<Resource> = LazyLock::new(|| {
    setrlimit(Resource::Locks, getrlimit(Resource::Locks))
        .map_or(Resource::Rss, |()| Resource::Locks)
});

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tag {
    /// The limit that holds the tag.
    pub resource: Resource,
    pub value: u64,
}

impl Tag {
    pub(crate) fn new() -> Self {
        // The value is far above any real limit, and small enough for shells to parse. It is a
        // multiple of 1024, because shells set the memory limit in KiB.
        Self { resource: *RESOURCE, value: ((random() >> 2) | (1 << 61)) & !1023 }
    }

    pub(crate) fn as_limit(self) -> Rlimit {
        Rlimit { current: Some(self.value), maximum: None }
    }

    /// Kills every process with this tag. Scans again until it finds no new process, since
    /// processes may fork during a scan.
    pub(crate) async fn kill_all(self, except: Option<Pid>) {
        const PASSES: usize = 50;
        let mark = format!(" {} ", self.value);
        let mut handled: HashSet<Pid> = except.into_iter().collect();
        let mut stopped = None;
        for _ in 0..PASSES {
            let handled_before = handled.len();
            for pid in all_processes() {
                if !handled.contains(&pid) && has_limit(pid, &mark) {
                    handled.insert(pid);
                    let _ = rustix::process::kill_process(pid, Signal::KILL);
                }
                if handled.len() >= FORK_BOMB_THRESHOLD {
                    stopped.get_or_insert_with(StopAllGuard::new);
                } else {
                    tokio::task::consume_budget().await;
                }
            }
            if handled.len() == handled_before {
                return;
            }
        }
    }
}

fn has_limit(pid: Pid, mark: &str) -> bool {
    let mut limits = [0; 2048];
    let length = File::open(format!("/proc/{}/limits", pid.as_raw_pid()))
        .and_then(|mut file| file.read(&mut limits));
    length.is_ok_and(|length| String::from_utf8_lossy(&limits[..length]).contains(mark))
}

/// Keeps all other processes in the sandbox stopped until it is dropped. One signal stops them all
/// at once, so none can fork in between, and the agent has the CPU to itself.
struct StopAllGuard;

impl StopAllGuard {
    /// Returns `None` unless the agent is PID 1. Otherwise the signal would reach processes outside
    /// the sandbox.
    fn new() -> Option<Self> {
        if std::process::id() != 1 {
            return None;
        }
        // This is `kill(-1)`, which signals every process except the sender.
        rustix::process::kill_process_group(Pid::INIT, Signal::STOP).ok().map(|()| Self)
    }
}

impl Drop for StopAllGuard {
    fn drop(&mut self) {
        for pid in all_processes().filter(|pid| !was_already_stopped(*pid)) {
            let _ = rustix::process::kill_process(pid, Signal::CONT);
        }
    }
}

/// A process that was stopped before the agent's `SIGSTOP` still has that signal pending.
fn was_already_stopped(pid: Pid) -> bool {
    let status = fs::read(format!("/proc/{}/status", pid.as_raw_pid())).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    let pending = field("ShdPnd:\t").and_then(|signals| u64::from_str_radix(signals, 16).ok());
    field("State:\t").is_some_and(|state| state.starts_with('T'))
        && pending.is_some_and(|signals| signals & (1 << (libc::SIGSTOP - 1)) != 0)
}

/// Lists processes by id. Parents usually come first, so they are killed before they can react to a
/// child's death.
pub(crate) fn all_processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}
