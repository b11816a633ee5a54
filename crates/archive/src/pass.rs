//! Tells which files have changed since a pass over a sandbox's files began.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PassStart {
    /// Seconds and nanoseconds, by the coarse clock with which the kernel stamps files.
    time: (i64, i64),
    /// The last names of the files that were mapped for writing, since such writes change no time.
    mapped: BTreeSet<OsString>,
}

impl PassStart {
    /// The sandbox's `processes` must be stopped, because a write sets a file's times before its content.
    pub fn now(processes: impl IntoIterator<Item = i32>) -> Self {
        let mut mapped = BTreeSet::new();
        for pid in processes {
            let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
            for line in maps.split(|byte| *byte == b'\n') {
                if let Some([_, b'w', _, b's']) = line.split(|byte| *byte == b' ').nth(1) {
                    let name = line.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
                    mapped.insert(OsStr::from_bytes(name).to_owned());
                }
            }
        }
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self { time: (now.tv_sec, now.tv_nsec), mapped }
    }

    /// Whether a file whose status changed at `ctime` is known to be as it was when the pass began.
    pub fn is_unchanged(&self, name: &OsStr, ctime: (i64, i64)) -> bool {
        // Some file systems keep whole seconds only.
        let is_older = if ctime.1 == 0 { ctime.0 < self.time.0 } else { ctime < self.time };
        is_older && !self.mapped.contains(name)
    }
}
