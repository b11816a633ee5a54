//! Marks all the processes of one command, with no need for cgroups or capabilities.
//!
//! The mark is the soft limit on file locks. Linux no longer enforces it, and it is inherited through
//! `setsid`, double forks, `env -i` and `su`.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::Read,
};

use rustix::process::{Pid, Rlimit, Signal};

use crate::random::random;

/// A command with this many processes may be making new ones faster than they can be killed.
const CROWD: usize = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tag(pub u64);

impl Tag {
    pub(crate) fn new() -> Self {
        // Far above any limit set in earnest, and within what shells can count.
        Self((random() >> 2) | (1 << 61))
    }

    pub(crate) fn as_limit(self) -> Rlimit {
        Rlimit { current: Some(self.0), maximum: None }
    }

    /// Looks again until a pass finds nothing new, since a process may fork while we look.
    pub(crate) async fn kill_all(self, spared: Option<Pid>) {
        const PASSES: usize = 50;
        let mark = format!(" {} ", self.0);
        let mut handled: HashSet<Pid> = spared.into_iter().collect();
        let mut stopped = None;
        for _ in 0..PASSES {
            let handled_before = handled.len();
            for pid in all_processes() {
                if !handled.contains(&pid) && has_limit(pid, &mark) {
                    handled.insert(pid);
                    let _ = rustix::process::kill_process(pid, Signal::KILL);
                }
                if handled.len() >= CROWD {
                    stopped.get_or_insert_with(AllStopped::new);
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

/// Keeps every other process of the sandbox stopped, until it is dropped. One signal reaches them all at
/// once, so none can fork meanwhile, and the agent has the CPU to itself.
struct AllStopped;

impl AllStopped {
    /// Only PID 1 can, since elsewhere "all" includes processes that are not the sandbox's.
    fn new() -> Option<Self> {
        if std::process::id() != 1 {
            return None;
        }
        // This is `kill(-1)`: the group of id 1 stands for every process but the sender.
        rustix::process::kill_process_group(Pid::INIT, Signal::STOP).ok().map(|()| Self)
    }
}

impl Drop for AllStopped {
    fn drop(&mut self) {
        for pid in all_processes().filter(|pid| !was_already_stopped(*pid)) {
            let _ = rustix::process::kill_process(pid, Signal::CONT);
        }
    }
}

/// Such a process has left our `SIGSTOP` pending.
fn was_already_stopped(pid: Pid) -> bool {
    let status = fs::read(format!("/proc/{}/status", pid.as_raw_pid())).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    let pending = field("ShdPnd:\t").and_then(|signals| u64::from_str_radix(signals, 16).ok());
    field("State:\t").is_some_and(|state| state.starts_with('T'))
        && pending.is_some_and(|signals| signals & (1 << (libc::SIGSTOP - 1)) != 0)
}

/// Parents tend to come first, so they die before they can react to the death of a child.
pub(crate) fn all_processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}
