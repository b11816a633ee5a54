//! A small machine for greedy workloads: cgroups and a disk of the test's own. It needs root.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::{Builder, Gateway};

const CGROUPS: &str = "/sys/fs/cgroup";

/// As in a container, the gateway sees the machine's cgroups as the top ones.
const ENTER_CGROUPS: &str = r#"
    for cgroup in $MACHINE_CGROUPS; do
        mkdir -p "$cgroup/gateway"; echo $$ >"$cgroup/gateway/cgroup.procs"
        mount --bind "$cgroup" "$(dirname "$cgroup")"
    done"#;

/// A mounted file system.
pub struct Disk(TempDir);

/// Limits on memory, process ids and disk. Drop this after the gateways that use it.
pub struct Machine {
    pub disk: Disk,
    cgroups: Vec<PathBuf>,
}

impl Disk {
    /// `script` must mount the file system on the folder `disk`.
    pub fn mount(script: &str) -> Self {
        let disk = Self(TempDir::new().unwrap());
        disk.sh(&format!("chmod 755 .; mkdir disk; {script}; chmod 777 disk"));
        disk
    }

    /// Makes an ext4 disk. Its image is the file `image`, beside the folder `disk`.
    pub fn ext4(size: &str) -> Self {
        Self::mount(&format!(
            "truncate -s {size} image; mkfs.ext4 -q -b 4096 image; mount -o loop image disk"
        ))
    }

    pub fn sh(&self, script: &str) {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&self.0).output();
        assert!(output.as_ref().unwrap().status.success(), "{script}: {output:?}");
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("disk").join(name)
    }

    pub fn free_mib(&self) -> u64 {
        let disk = rustix::fs::statvfs(self.path("")).unwrap();
        (disk.f_bavail * disk.f_frsize) >> 20
    }

    /// Puts the gateway's data folder on this disk.
    pub fn apply_to(&self, builder: Builder) -> Builder {
        builder.env("SANDGATE_DATA_DIR", self.path("data").to_str().unwrap())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(self.path("")).status().unwrap();
    }
}

impl Machine {
    pub fn new(memory: &str, pids: u32, disk: &str) -> Self {
        let (top, name) =
            (Path::new(CGROUPS), format!("sandgate-test-{:08x}", rand::random::<u32>()));
        let unified = top.join("cgroup.controllers").exists();
        let (controllers, memory_file) = match unified {
            true => (&[""][..], "memory.max"),
            false => (&["memory", "pids", "cpu", "freezer"][..], "memory.limit_in_bytes"),
        };
        if unified {
            fs::write(top.join("cgroup.subtree_control"), "+memory +pids +cpu").unwrap();
        }
        let cgroups =
            Vec::from_iter(controllers.iter().map(|controller| top.join(controller).join(&name)));
        cgroups.iter().for_each(|cgroup| fs::create_dir(cgroup).unwrap());
        fs::write(cgroups[0].join(memory_file), memory).unwrap();
        fs::write(cgroups[usize::from(!unified)].join("pids.max"), pids.to_string()).unwrap();
        Self { disk: Disk::ext4(disk), cgroups }
    }

    pub fn apply_to(&self, builder: Builder) -> Builder {
        let cgroups = Vec::from_iter(self.cgroups.iter().map(|cgroup| cgroup.to_str().unwrap()));
        self.disk
            .apply_to(builder)
            .env("MACHINE_CGROUPS", &cgroups.join(" "))
            .setup_script(ENTER_CGROUPS)
    }

    pub async fn gateway(&self) -> Gateway {
        self.apply_to(Gateway::builder()).start().await
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // A stopped sandbox's keeper, and the removal of its files, can take a moment longer.
        for _ in 0..100 {
            self.cgroups.retain(|cgroup| remove_cgroup(cgroup).is_err());
            if self.cgroups.is_empty() {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }
}

fn remove_cgroup(cgroup: &Path) -> std::io::Result<()> {
    let children = fs::read_dir(cgroup)?.flatten().map(|entry| entry.path());
    children.filter(|child| child.is_dir()).try_for_each(|child| remove_cgroup(&child))?;
    fs::remove_dir(cgroup)
}
