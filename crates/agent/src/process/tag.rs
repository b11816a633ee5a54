//! Marks all the processes of one command, with no need for cgroups or capabilities.
//!
//! The mark is the soft limit on file locks. Linux no longer enforces it, and it is inherited through
//! `setsid`, double forks, `env -i` and `su`.

use std::{collections::HashSet, fs};

use rustix::process::{Pid, Rlimit, Signal};

use crate::agent::random;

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
        for _ in 0..PASSES {
            let handled_before = handled.len();
            for pid in all_processes() {
                let limits = fs::read_to_string(format!("/proc/{}/limits", pid.as_raw_pid()));
                if limits.is_ok_and(|limits| limits.contains(&mark)) && handled.insert(pid) {
                    let _ = rustix::process::kill_process(pid, Signal::KILL);
                }
                tokio::task::consume_budget().await;
            }
            if handled.len() == handled_before {
                return;
            }
        }
    }
}

/// Parents tend to come first, so they die before they can react to the death of a child.
pub(crate) fn all_processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}
