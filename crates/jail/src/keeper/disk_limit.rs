//! Enforces a sandbox's `disk` limit, and reports its usage to the agent.
//!
//! Counting a sandbox's files is slow, and reading the disk's free space is quick. So the files are
//! counted only when the disk has lost as much space as the sandbox had left, and the sandbox has
//! run in the meantime.
//!
//! While the sandbox is over its limit, its processes get a file size limit. As on a full disk,
//! processes that write fail, the others continue, and files can be removed. If usage still grows,
//! the processes are killed.

use std::{
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    net::{SendFlags, send},
    process::{Resource, Rlimit, getrlimit, prlimit},
};
use sandgate_jail::{Processes, ResourceLevel};

use crate::disk_use;

/// The file size limit in a sandbox that is over its `disk`. It is not zero, because the agent
/// passes commands to shells in files.
const LARGEST_FILE_WHEN_FULL: u64 = 64 << 10;
/// How much more a sandbox may write in small files before its processes are killed.
const GRACE_BYTES: u64 = 4 << 20;
/// Roughly the most bytes that one sandbox can write in a second.
const MAX_WRITE_RATE: f64 = 4e9;
const SHORTEST_WAIT: Duration = Duration::from_millis(4);
const SHORTEST_WAIT_ON_A_QUIET_DISK: Duration = Duration::from_millis(16);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// Deletions elsewhere on the disk can hide a sandbox's growth, so an active sandbox is also
/// counted at this interval.
const RECOUNT_AFTER: Duration = Duration::from_secs(10);

const NO_LIMIT: u64 = u64::MAX;

pub(super) struct DiskLimit {
    changes: File,
    processes: Processes,
    limit: Option<u64>,
    count: DiskCount,
    free_bytes: u64,
    /// The usage at which the sandbox's processes are killed. It is set while the sandbox is over
    /// its limit.
    kill_at: Option<u64>,
    /// A process that forks while the limit is being lifted can be missed, so the limit is lifted
    /// twice.
    lift_again: bool,
}

/// The latest count of the sandbox's files, and what has happened since.
struct DiskCount {
    bytes: u64,
    activity: u64,
    ended: Instant,
    took: Duration,
    disk_lost: u64,
    disk_gained: u64,
    /// The bytes that `fallocate` calls have been allowed since the count.
    allocated: u64,
}

impl DiskLimit {
    pub(super) fn new(changes: File, processes: Processes) -> Self {
        // A restarted sandbox already has files, so the first check must count them.
        let (ended, took, disk_lost) = (Instant::now(), Duration::ZERO, u64::MAX);
        let count = DiskCount {
            bytes: 0,
            activity: 0,
            ended,
            took,
            disk_lost,
            disk_gained: 0,
            allocated: 0,
        };
        Self {
            changes,
            processes,
            limit: None,
            count,
            free_bytes: 0,
            kill_at: None,
            lift_again: false,
        }
    }

    /// Runs until the sandbox ends. The agent sends two numbers: a request id, and a limit that
    /// applies if it is the lowest so far. Unless the id is 0, the reply has three numbers: the id,
    /// the bytes used and the limit.
    pub(super) fn watch(shared: &Mutex<Self>, agent: &OwnedFd) -> io::Result<()> {
        let mut wait = None;
        loop {
            let timeout = wait.and_then(|wait| Timespec::try_from(wait).ok());
            let ready =
                retry_on_intr(|| poll(&mut [PollFd::new(agent, PollFlags::IN)], timeout.as_ref()))?;
            let mut this = shared.lock();
            let is_quiet = !this.read_free_space()?;
            if ready > 0 {
                this.handle_message(agent)?;
            } else if this.count_is_due() {
                this.enforce();
            }
            let shortest = if is_quiet { SHORTEST_WAIT_ON_A_QUIET_DISK } else { SHORTEST_WAIT };
            let until_full = |headroom| Duration::from_secs_f64(headroom as f64 / MAX_WRITE_RATE);
            wait =
                this.headroom().map(|headroom| until_full(headroom).clamp(shortest, LONGEST_WAIT));
        }
    }

    /// `fallocate` can take any amount of space instantly, so it is checked in advance. `file` is a
    /// path to the open file, and `length` is the size of the range.
    pub(super) fn allows_allocating(&mut self, file: &str, length: u64) -> bool {
        let Some(limit) = self.limit.filter(|_| disk_use::is_on_overlay(file.as_ref())) else {
            return true;
        };
        let allocated = fs::metadata(file).map_or(0, |file| file.blocks() * 512);
        // The range may or may not overlap the blocks that the file already has.
        let (most, least) = (length, length.saturating_sub(allocated));
        if (self.count.bytes + self.count.allocated).saturating_add(most) > limit {
            self.enforce_on_request();
        }
        let fits = self.count.bytes.saturating_add(least) <= limit;
        self.count.allocated += if fits { most.min(limit) } else { 0 };
        fits
    }

    /// This is rate-limited, because the workload can trigger it at will and must not keep the
    /// keeper busy.
    fn enforce_on_request(&mut self) {
        thread::sleep(self.count.took.saturating_sub(self.count.ended.elapsed()));
        self.enforce();
    }

    fn handle_message(&mut self, agent: &OwnedFd) -> io::Result<()> {
        let mut message = [[0; 8]; 2];
        if rustix::io::read(agent, message.as_flattened_mut())? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let [id, limit] = message.map(u64::from_le_bytes);
        let limit = limit.min(self.limit.unwrap_or(NO_LIMIT));
        self.limit = (limit != NO_LIMIT).then_some(limit);
        if id != 0 {
            self.enforce_on_request();
            let answer = [id, self.count.bytes, limit].map(u64::to_le_bytes).concat();
            send(agent, &answer, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).ok();
        }
        Ok(())
    }

    /// Returns whether the free space has changed.
    fn read_free_space(&mut self) -> io::Result<bool> {
        let free = ResourceLevel::of_disk(&self.changes)?.next().map_or(0, |disk| disk.free);
        let before = std::mem::replace(&mut self.free_bytes, free);
        let DiskCount { disk_lost, disk_gained, .. } = &mut self.count;
        *disk_lost = disk_lost.saturating_add(before.saturating_sub(free));
        *disk_gained = disk_gained.saturating_add(free.saturating_sub(before));
        Ok(free != before)
    }

    /// Returns a lower bound on how much the sandbox can write before it is restricted or killed.
    fn headroom(&self) -> Option<u64> {
        let left = self.kill_at.or(self.limit)?.saturating_sub(self.count.bytes);
        Some(left.saturating_sub(self.count.disk_lost))
    }

    fn count_is_due(&mut self) -> bool {
        let (since, took) = (self.count.ended.elapsed(), self.count.took);
        let may_be_under_again = self.kill_at.is_some() && self.count.disk_gained > 0;
        let may_have_changed = self.headroom() == Some(0) || may_be_under_again || self.lift_again;
        let is_old = since > RECOUNT_AFTER.max(100 * took);
        // Counting takes at most a fifth of this thread's time.
        if since < 4 * took || !(may_have_changed || is_old) {
            return false;
        }
        let has_run = activity(self.processes) != self.count.activity;
        if !has_run {
            (self.count.ended, self.count.disk_lost, self.count.disk_gained) =
                (Instant::now(), 0, 0);
        }
        has_run || self.lift_again
    }

    fn enforce(&mut self) {
        let (began, activity) = (Instant::now(), activity(self.processes));
        let bytes = disk_use::measure(&self.changes, self.processes).bytes;
        let (ended, took) = (Instant::now(), began.elapsed());
        self.count =
            DiskCount { bytes, activity, ended, took, disk_lost: 0, disk_gained: 0, allocated: 0 };

        if self.limit.is_none_or(|limit| bytes <= limit) {
            let was_over = self.kill_at.take().is_some();
            if std::mem::replace(&mut self.lift_again, was_over) || was_over {
                self.limit_file_size(getrlimit(Resource::Fsize).maximum);
            }
            return;
        }
        self.lift_again = false;
        self.limit_file_size(Some(LARGEST_FILE_WHEN_FULL));
        match self.kill_at {
            Some(kill_at) if bytes <= kill_at => {
                self.kill_at = Some(kill_at.min(bytes + GRACE_BYTES))
            }
            earlier => {
                if earlier.is_some() {
                    self.processes.kill_workload();
                }
                // Count again, so that data written during the first count does not use up the
                // grace.
                let now = disk_use::measure(&self.changes, self.processes).bytes;
                self.kill_at = Some(now + GRACE_BYTES);
            }
        }
    }

    fn limit_file_size(&self, current: Option<u64>) {
        let limit = Rlimit { current, ..getrlimit(Resource::Fsize) };
        self.processes.checked().for_each(|pid| _ = prlimit(Some(pid), Resource::Fsize, limit));
    }
}

/// Returns a number that changes whenever the sandbox's processes do any work. It is the sum of
/// their page faults and CPU time, which include those of ended processes, and of the bytes that
/// they have written.
fn activity(processes: Processes) -> u64 {
    let of_one = |pid| -> u64 {
        let stat = Processes::read(pid, "stat");
        let after_name = stat.rsplit(')').next().unwrap_or_default().split_ascii_whitespace();
        let counters = after_name.skip(7).take(8).filter_map(|count| count.parse::<u64>().ok());
        counters
            .chain(sandgate_jail::number_after(&Processes::read(pid, "io"), "write_bytes:"))
            .sum()
    };
    processes.iter().map(of_one).sum()
}
