//! Holds a sandbox to its `disk`, and tells its agent what it uses.
//!
//! Counting a sandbox's files is slow, and reading the disk's free space is quick. So the files are counted
//! only when the disk has lost as much space as the sandbox had left, and the sandbox has run meanwhile.
//!
//! Over its limit, the sandbox's processes get a limit on the size of files. As on a full disk, those that
//! write fail, the others go on, and files can be removed. If it grows all the same, they are killed.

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
use sandgate_jail::{Processes, Supply};

use crate::disk_use;

/// The limit on files' size in a sandbox that is over its `disk`. The agent hands commands to shells in
/// files, so it is not zero.
const LARGEST_FILE_WHEN_FULL: u64 = 64 << 10;
/// How much more a sandbox may take in small files before its processes are killed.
const GRACE_BYTES: u64 = 4 << 20;
/// About the most that one sandbox writes in a second.
const TOP_RATE: f64 = 4e9;
const SHORTEST_WAIT: Duration = Duration::from_millis(4);
const SHORTEST_WAIT_ON_A_QUIET_DISK: Duration = Duration::from_millis(16);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// Others' deletions can hide a sandbox's growth, so one that runs is also counted now and then.
const RECOUNT_AFTER: Duration = Duration::from_secs(10);

const NO_LIMIT: u64 = u64::MAX;

pub(super) struct DiskLimit {
    changes: File,
    processes: Processes,
    limit: Option<u64>,
    count: Count,
    free_bytes: u64,
    /// While it is over its limit: the use at which its processes are killed.
    kill_at: Option<u64>,
    /// A process that forks while the limit is lifted can be missed, so it is lifted twice.
    lift_again: bool,
}

/// The latest count of the sandbox's files, and what has happened since.
struct Count {
    bytes: u64,
    activity: u64,
    ended: Instant,
    took: Duration,
    disk_lost: u64,
    disk_gained: u64,
    /// What `fallocate` was allowed.
    allocated: u64,
}

impl DiskLimit {
    pub(super) fn new(changes: File, processes: Processes) -> Self {
        // A restarted sandbox has files already, so the first look counts them.
        let (ended, took, disk_lost) = (Instant::now(), Duration::ZERO, u64::MAX);
        let count =
            Count { bytes: 0, activity: 0, ended, took, disk_lost, disk_gained: 0, allocated: 0 };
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

    /// Runs until the sandbox ends. The agent sends two numbers: an id, and a limit that applies if it is
    /// the lowest so far. Unless the id is 0 it gets three back: the id, the bytes used and the limit.
    pub(super) fn watch(shared: &Mutex<Self>, agent: &OwnedFd) -> io::Result<()> {
        let mut wait = None;
        loop {
            let timeout = wait.and_then(|wait| Timespec::try_from(wait).ok());
            let ready =
                retry_on_intr(|| poll(&mut [PollFd::new(agent, PollFlags::IN)], timeout.as_ref()))?;
            let mut this = shared.lock();
            let is_quiet = !this.read_free_space()?;
            if ready > 0 {
                this.hear(agent)?;
            } else if this.count_is_due() {
                this.enforce();
            }
            let shortest = if is_quiet { SHORTEST_WAIT_ON_A_QUIET_DISK } else { SHORTEST_WAIT };
            let until_full = |room| Duration::from_secs_f64(room as f64 / TOP_RATE);
            wait = this.room().map(|room| until_full(room).clamp(shortest, LONGEST_WAIT));
        }
    }

    /// `fallocate` takes any amount in an instant, so it is checked beforehand. `file` is a path to the
    /// open file, and `length` is the size of the range.
    pub(super) fn allows_allocating(&mut self, file: &str, length: u64) -> bool {
        let Some(limit) = self.limit.filter(|_| disk_use::is_on_overlay(file.as_ref())) else {
            return true;
        };
        let allocated = fs::metadata(file).map_or(0, |file| file.blocks() * 512);
        // The range may be apart from what the file has, or the same.
        let (most, least) = (length, length.saturating_sub(allocated));
        if (self.count.bytes + self.count.allocated).saturating_add(most) > limit {
            self.enforce_on_request();
        }
        let fits = self.count.bytes.saturating_add(least) <= limit;
        self.count.allocated += if fits { most.min(limit) } else { 0 };
        fits
    }

    /// The workload can cause any number of these, and must not keep the keeper busy.
    fn enforce_on_request(&mut self) {
        thread::sleep(self.count.took.saturating_sub(self.count.ended.elapsed()));
        self.enforce();
    }

    fn hear(&mut self, agent: &OwnedFd) -> io::Result<()> {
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

    /// Says whether it has changed.
    fn read_free_space(&mut self) -> io::Result<bool> {
        let free = Supply::of_disk(&self.changes)?.next().map_or(0, |disk| disk.free);
        let before = std::mem::replace(&mut self.free_bytes, free);
        let Count { disk_lost, disk_gained, .. } = &mut self.count;
        *disk_lost = disk_lost.saturating_add(before.saturating_sub(free));
        *disk_gained = disk_gained.saturating_add(free.saturating_sub(before));
        Ok(free != before)
    }

    /// The least that the sandbox can have left before the next step is due.
    fn room(&self) -> Option<u64> {
        let left = self.kill_at.or(self.limit)?.saturating_sub(self.count.bytes);
        Some(left.saturating_sub(self.count.disk_lost))
    }

    fn count_is_due(&mut self) -> bool {
        let (since, took) = (self.count.ended.elapsed(), self.count.took);
        let may_be_under_again = self.kill_at.is_some() && self.count.disk_gained > 0;
        let may_have_changed = self.room() == Some(0) || may_be_under_again || self.lift_again;
        let is_old = since > RECOUNT_AFTER.max(100 * took);
        // Counting takes a fifth of this thread's time at most.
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
            Count { bytes, activity, ended, took, disk_lost: 0, disk_gained: 0, allocated: 0 };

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
                // What was written during the count is not held against it.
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

/// A number that changes when the sandbox's processes do any work. It adds up their page faults and CPU
/// time, which include those of processes that have ended, and the bytes that they have written.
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
