//! How much of each of the machine's resources is kept free.
//!
//! That amount is the resource's *reserve*. With less than one reserve free, a sandbox is evicted.
//! With less than two, no new sandbox starts.

use std::{fmt, io, num::NonZero, os::fd::AsFd, sync::LazyLock, thread};

use rustix::{
    fs::{StatVfs, fstatvfs},
    io::Errno,
};

use crate::failure::with_context;

/// On a full disk, overlayfs mounts read-only instead of failing. So a start must always have this
/// many bytes free.
const MIN_DISK_RESERVE: u64 = 8 << 20;

static CORES: LazyLock<u64> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get) as u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Memory,
    Disk,
    Inodes,
    Pids,
}

/// One limit on a resource, and how much is free under that limit.
#[derive(Clone, Copy, Debug)]
pub struct ResourceLevel {
    pub resource: Resource,
    pub total: u64,
    pub free: u64,
}

impl fmt::Display for Resource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Memory => "memory",
            Self::Disk => "disk space",
            Self::Inodes => "inodes",
            Self::Pids => "process ids",
        })
    }
}

impl Resource {
    pub const ALL: [Self; 4] = [Self::Memory, Self::Disk, Self::Inodes, Self::Pids];

    pub fn is_on_disk(self) -> bool {
        matches!(self, Self::Disk | Self::Inodes)
    }

    /// Returns roughly the most that all cores together can use up in a second.
    pub fn top_rate(self) -> u64 {
        *CORES
            * match self {
                Self::Memory | Self::Disk => 2560 << 20,
                Self::Inodes => 100_000,
                Self::Pids => 10_000,
            }
    }
}

impl ResourceLevel {
    /// Returns the supply of bytes and, if the file system limits them, the supply of inodes.
    pub fn of_disk(file: impl AsFd) -> io::Result<impl Iterator<Item = Self>> {
        Ok(Self::of_file_system(&fstatvfs(file)?))
    }

    /// As [`Self::of_disk`], for figures that the caller has already read.
    pub fn of_file_system(disk: &StatVfs) -> impl Iterator<Item = Self> + use<> {
        let [total, free] = [disk.f_blocks, disk.f_bavail].map(|n| n.saturating_mul(disk.f_frsize));
        let bytes = Self { resource: Resource::Disk, total, free };
        let inodes = Self { resource: Resource::Inodes, total: disk.f_files, free: disk.f_favail };
        [bytes, inodes].into_iter().filter(|supply| supply.total > 0)
    }

    /// Fails if storing `bytes` would leave too little space for a sandbox to start. So a pull or a
    /// snapshot never causes an eviction.
    pub fn require_disk_room(file: impl AsFd, bytes: u64) -> io::Result<()> {
        let fits = Self::of_disk(file)?.all(|supply| {
            let needed = if supply.resource == Resource::Disk { bytes } else { 1 };
            Self { free: supply.free.saturating_sub(needed), ..supply }.allows_starts()
        });
        let context = "the data folder's disk must keep two reserves free";
        if fits { Ok(()) } else { Err(with_context(context, Errno::NOSPC.into())) }
    }

    /// Returns the amount that lasts a tenth of a second at the top rate, which is enough time to
    /// evict a sandbox. On a small machine, it is a share of the total instead.
    pub fn reserve(self) -> u64 {
        let share = match self.resource {
            Resource::Memory => self.total / 20,
            Resource::Disk => (self.total / 10).max(MIN_DISK_RESERVE),
            Resource::Inodes | Resource::Pids => self.total / 10,
        };
        share.min(self.resource.top_rate() / 10)
    }

    pub fn allows_starts(self) -> bool {
        self.free >= 2 * self.reserve()
    }

    pub fn is_short(self) -> bool {
        self.free < self.reserve()
    }

    /// Whether so little is left that a sandbox may just have been refused some. The sandbox agent uses
    /// this test too. The thresholds are above zero because a failed command frees what it held, and file
    /// systems give back some of the space that they set aside for writes in progress.
    pub fn is_exhausted(self) -> bool {
        let least = match self.resource {
            Resource::Memory | Resource::Disk => (self.total / 50).min(64 << 20),
            Resource::Inodes | Resource::Pids => 16,
        };
        self.free < least
    }
}
