//! Measures how much memory and how many process ids the machine has left.
//!
//! The limits of the cgroups above the sandboxes count too, which matters when the gateway runs in
//! a container.

use std::{fs, path::Path};

use sandgate_jail::{Cgroup, MemoryUse, Resource, ResourceLevel, number_after, read_number};

pub(super) const CGROUP_MOUNT: &str = "/sys/fs/cgroup";

/// `parent` is the cgroup that holds all sandboxes.
pub(super) fn memory(parent: Option<&Cgroup>) -> Vec<ResourceLevel> {
    let resource = Resource::Memory;
    let machine = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let [total, free] =
        ["MemTotal:", "MemAvailable:"].map(|name| number_after(&machine, name).unwrap_or(0) << 10);
    let of_cgroup = |folder: &Path| {
        let limits = ["memory.max", "memory.limit_in_bytes"];
        let limit = limits.iter().find_map(|file| read_number(&folder.join(file)));
        let limit = limit.filter(|limit| *limit < total)?;
        let free = limit.saturating_sub(MemoryUse::of_cgroup(folder)?.used);
        Some(ResourceLevel { resource, total: limit, free })
    };
    let cgroups = parent.into_iter().flat_map(|parent| with_ancestors(parent.memory_folder()));
    cgroups.filter_map(of_cgroup).chain([ResourceLevel { resource, total, free }]).collect()
}

/// `folder` is a cgroup that holds all sandboxes.
pub(super) fn pids(folder: Option<&Path>) -> Vec<ResourceLevel> {
    let supply = |total: u64, used| ResourceLevel {
        resource: Resource::Pids,
        total,
        free: total.saturating_sub(used),
    };
    let of_machine = || {
        let limits = ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"];
        let total = limits.iter().filter_map(|file| read_number(file.as_ref())).min()?;
        // The fourth field is `running/all`, and counts the threads of every namespace.
        let load = fs::read_to_string("/proc/loadavg").ok()?;
        Some(supply(total, load.split_once('/')?.1.split(' ').next()?.parse().ok()?))
    };
    let of_cgroup = |folder: &Path| {
        Some(supply(
            read_number(&folder.join("pids.max"))?,
            read_number(&folder.join("pids.current"))?,
        ))
    };
    folder.into_iter().flat_map(with_ancestors).filter_map(of_cgroup).chain(of_machine()).collect()
}

fn with_ancestors(cgroup: &Path) -> impl Iterator<Item = &Path> {
    cgroup.ancestors().take_while(|folder| folder.starts_with(CGROUP_MOUNT))
}
