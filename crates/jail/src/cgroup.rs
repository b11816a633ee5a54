//! Locates and reads a cgroup's files, for both cgroup v1 and v2.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cgroup {
    V1 { memory: PathBuf, cpu: PathBuf, pids: PathBuf, freezer: PathBuf },
    V2(PathBuf),
}

/// Memory usage, in bytes.
#[derive(Clone, Copy, Default)]
pub struct MemoryUse {
    /// Memory that the kernel cannot reclaim.
    pub used: u64,
    /// Cached files, which the kernel can reclaim.
    pub cached: u64,
}

impl Cgroup {
    pub fn folders(&self) -> Vec<&PathBuf> {
        match self {
            Self::V1 { memory, cpu, pids, freezer } => vec![memory, cpu, pids, freezer],
            Self::V2(folder) => vec![folder],
        }
    }

    pub fn memory_folder(&self) -> &Path {
        let (Self::V1 { memory: folder, .. } | Self::V2(folder)) = self;
        folder
    }

    pub fn pids_folder(&self) -> &Path {
        let (Self::V1 { pids: folder, .. } | Self::V2(folder)) = self;
        folder
    }

    /// Whether the cgroup has been told to freeze.
    pub fn is_freezing(&self) -> bool {
        let order = match self {
            Self::V1 { freezer, .. } => freezer.join("freezer.self_freezing"),
            Self::V2(folder) => folder.join("cgroup.freeze"),
        };
        read_number(&order) == Some(1)
    }

    /// Returns how many of the cgroup's processes the kernel has killed for lack of memory.
    pub fn oom_kills(&self) -> u64 {
        number_after(&fs::read_to_string(self.oom_counter()).unwrap_or_default(), "oom_kill")
            .unwrap_or(0)
    }

    /// The file with the line `oom_kill N`.
    pub fn oom_counter(&self) -> PathBuf {
        match self {
            Self::V1 { memory, .. } => memory.join("memory.oom_control"),
            Self::V2(folder) => folder.join("memory.events"),
        }
    }
}

impl MemoryUse {
    /// Reads the usage of the cgroup in `folder`, including its descendants.
    pub fn of_cgroup(folder: &Path) -> Option<Self> {
        let stat = fs::read_to_string(folder.join("memory.stat")).ok()?;
        let sum = |names: &[&str]| names.iter().filter_map(|name| number_after(&stat, name)).sum();
        Some(match read_number(&folder.join("memory.current")) {
            Some(total) => {
                let cached = sum(&["active_file", "inactive_file", "slab_reclaimable"]);
                Self { used: total.saturating_sub(cached), cached }
            }
            // In cgroup v1, the total includes the kernel's caches, whose size is not reported.
            None => Self {
                used: sum(&["total_rss", "total_shmem"]),
                cached: sum(&["total_active_file", "total_inactive_file"]),
            },
        })
    }
}

/// Returns `None` if the file is missing or contains `max`.
pub fn read_number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// The number on the line whose first word is `name`, as in `memory.stat` or `/proc/meminfo`.
pub fn number_after(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}
