//! Tells a kill for lack of memory from any other, by the cgroup's count of such kills.

use std::{
    fs::{self, File},
    os::{fd::OwnedFd, unix::fs::FileExt},
};

use sandgate_link::calls::Ending;

pub(crate) struct OomCounter(Option<File>);

impl OomCounter {
    pub(crate) fn open(given: Option<OwnedFd>) -> Self {
        Self(given.map(File::from).or_else(own_cgroups_counter))
    }

    pub(crate) fn kills(&self) -> u64 {
        let mut buffer = [0; 512];
        let length = self.0.as_ref().and_then(|file| file.read_at(&mut buffer, 0).ok());
        let text = String::from_utf8_lossy(&buffer[..length.unwrap_or(0)]);
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }

    /// Refines the ending of a command that began when the count was `kills_before`.
    pub(crate) fn explain(&self, ending: Ending, kills_before: u64) -> Ending {
        const KILLED_CHILD: i32 = 128 + libc::SIGKILL;
        let killed =
            matches!(ending, Ending::Signaled(libc::SIGKILL) | Ending::Exited(KILLED_CHILD));
        if killed && self.kills() > kills_before { Ending::OutOfMemory } else { ending }
    }
}

fn own_cgroups_counter() -> Option<File> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let versions = [
        (":memory:", "/sys/fs/cgroup/memory", "memory.oom_control"),
        ("0::", "/sys/fs/cgroup", "memory.events"),
    ];
    versions.into_iter().find_map(|(marker, mount, file)| {
        let (_, path) = memberships.lines().find_map(|line| line.split_once(marker))?;
        // A container has either the whole tree mounted or only its own group.
        let open = |path| File::open(format!("{mount}{path}/{file}")).ok();
        open(path).or_else(|| open(""))
    })
}
