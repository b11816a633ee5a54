//! Lists and acts on a sandbox's processes from outside the sandbox. This needs no cgroup.

use std::{collections::HashSet, fs, io, iter, os::unix::fs::MetadataExt};

use rustix::process::{Pid, Signal, kill_process};

use crate::number_after;

#[derive(Clone, Copy)]
pub struct Processes {
    pub init: i32,
}

impl Processes {
    pub fn of(init: i32) -> Self {
        Self { init }
    }

    /// Yields the init first. A process's children are listed only when the next item is requested.
    /// So whatever the caller does to a process is either inherited by a new child or done to that
    /// child too.
    pub fn iter(self) -> impl Iterator<Item = i32> {
        let (mut pending, mut last) = (vec![self.init], None);
        iter::from_fn(move || {
            pending.extend(last.into_iter().flat_map(children));
            last = pending.pop();
            last
        })
    }

    /// Like [`Self::iter`], for callers that act on the processes. Each is checked to be in the
    /// sandbox just before it is yielded, because the id of an ended process can be reused.
    pub fn checked(self) -> impl Iterator<Item = Pid> {
        self.iter().filter(move |pid| self.contains(*pid)).filter_map(Pid::from_raw)
    }

    /// Kills every process but the init. Scans again until it finds no new process, because orphans
    /// change parents during a scan.
    pub fn kill_workload(self) {
        const PASSES: usize = 50;
        let mut killed = HashSet::new();
        for _ in 0..PASSES {
            let new =
                self.checked().filter(|pid| pid.as_raw_pid() != self.init && killed.insert(*pid));
            if new.inspect(|pid| _ = kill_process(*pid, Signal::KILL)).count() == 0 {
                return;
            }
        }
    }

    fn contains(self, pid: i32) -> bool {
        let namespace = |pid| io::Result::Ok(fs::metadata(format!("/proc/{pid}/ns/pid"))?.ino());
        matches!((namespace(pid), namespace(self.init)), (Ok(its), Ok(ours)) if its == ours)
    }

    /// Returns the processes' memory usage in bytes, without mapped files.
    pub fn memory(self) -> u64 {
        self.sum_of_status(&["RssAnon:", "RssShmem:"]) << 10
    }

    pub fn thread_count(self) -> u64 {
        self.sum_of_status(&["Threads:"])
    }

    /// The ids of one process's threads.
    pub fn threads(pid: i32) -> impl Iterator<Item = i32> {
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        tasks.filter_map(|task| task.file_name().to_str()?.parse().ok())
    }

    /// Reads one of a process's files in `/proc`. Returns an empty string if the process has just
    /// ended.
    pub fn read(pid: i32, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into()
    }

    fn sum_of_status(self, lines: &[&str]) -> u64 {
        let of_one = |status: String| -> u64 {
            lines.iter().filter_map(|line| number_after(&status, line)).sum()
        };
        self.iter().map(|pid| of_one(Self::read(pid, "status"))).sum()
    }
}

fn children(pid: i32) -> Vec<i32> {
    let lists =
        Processes::threads(pid).map(|id| Processes::read(pid, &format!("task/{id}/children")));
    lists.collect::<String>().split_ascii_whitespace().filter_map(|id| id.parse().ok()).collect()
}
