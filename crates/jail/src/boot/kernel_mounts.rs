//! Mounts `/proc`, `/sys`, `/dev` and the like. The kernel allows creating these mounts only while
//! the machine's own are visible.

use std::{
    fs::{self, File},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::{OpenOptionsExt, symlink},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::{
    fs::{StatVfsMountFlags, statvfs},
    mount::{MountAttrFlags, MountFlags, mount_remount},
};
use sandgate_jail::{Cgroup, Ids, Plan};

use super::mounts::{attach, attach_folder, clone_mount, new_mount, subfolder};
use crate::{fd_passing, keeper::Size, namespaces::path_of};

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
const CGROUPS: &str = "/sys/fs/cgroup";
const TTY_GROUP: u32 = 5;

const NO_SUID_OR_DEV: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
const NO_EXEC: MountAttrFlags = NO_SUID_OR_DEV.union(MountAttrFlags::MOUNT_ATTR_NOEXEC);
const READ_ONLY: MountAttrFlags = NO_EXEC.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

const PROC_HINT: &str = "the gateway's own /proc and /sys must have no part masked; run a container \
    with --privileged";

/// The files and mounts that must be opened before the init switches to the sandbox's ids.
pub(super) struct PrivilegedHandles {
    fuse: Option<File>,
    /// For each cgroup v1 controller, a mount of the sandbox's own cgroup.
    controllers: Vec<(PathBuf, OwnedFd)>,
}

impl PrivilegedHandles {
    pub(super) fn open(plan: &Plan) -> Result<Self> {
        let fuse =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/fuse");
        let mut controllers = Vec::new();
        if let Some(Cgroup::V1 { memory, cpu, pids, .. }) = &plan.cgroup {
            for (name, folder) in [("memory", memory), ("cpu", cpu), ("pids", pids)] {
                controllers.push((Path::new(CGROUPS).join(name), clone_mount(folder)?));
            }
        }
        Ok(Self { fuse: fuse.ok(), controllers })
    }
}

pub(super) struct KernelMounts {
    folders: Vec<(&'static str, OwnedFd)>,
    controllers: Vec<(PathBuf, OwnedFd)>,
    devices: Vec<(PathBuf, OwnedFd)>,
    size_files: Vec<(&'static str, OwnedFd)>,
}

impl KernelMounts {
    /// Creates the mounts without putting them in place. `stage` is a folder for temporary mounts.
    pub(super) fn prepare(
        plan: &Plan,
        ids: Ids,
        handles: PrivilegedHandles,
        size: &mut Size,
        stage: &OwnedFd,
        keeper: &OwnedFd,
    ) -> Result<Self> {
        // Do this first, so that the keeper has woken up by the time it is needed.
        let size_folder = subfolder(stage, "size")?;
        let size_system = size_file_system(handles.fuse, size, keeper)?;

        // Killing processes does not free shared memory, so it must never be able to fill the
        // memory limit.
        let shared_bytes = (plan.memory_bytes / 2).to_string();
        let tty_group = if ids.counts()[1] > TTY_GROUP { TTY_GROUP } else { 0 }.to_string();
        let terminals =
            [("ptmxmode", "0666"), ("mode", "0620"), ("gid", &tty_group), ("max", "256")];
        let mut folders = vec![
            ("/dev", new_mount("tmpfs", &[("mode", "755"), ("size", "1m")], NO_SUID_OR_DEV)?),
            ("/dev/pts", new_mount("devpts", &terminals, MountAttrFlags::MOUNT_ATTR_NOSUID)?),
            ("/dev/shm", new_mount("tmpfs", &[("size", &shared_bytes)], NO_SUID_OR_DEV)?),
            ("/sys", new_mount("sysfs", &[], READ_ONLY).context(PROC_HINT)?),
        ];
        // A kernel may be built without message queues.
        folders.extend(new_mount("mqueue", &[], NO_EXEC).map(|queues| ("/dev/mqueue", queues)));
        // Language runtimes read the cgroup's limits to size their heaps and thread pools.
        match plan.cgroup {
            Some(Cgroup::V2(_)) => folders.push((CGROUPS, new_mount("cgroup2", &[], READ_ONLY)?)),
            Some(Cgroup::V1 { .. }) => folders
                .push((CGROUPS, new_mount("tmpfs", &[("mode", "755"), ("size", "4k")], NO_EXEC)?)),
            None => {}
        }
        folders.push(("/proc", new_mount("proc", &[], NO_EXEC).context(PROC_HINT)?));
        let device = |name| {
            let path = Path::new("/dev").join(name);
            let mount = clone_mount(&path).with_context(|| format!("cannot share /dev/{name}"))?;
            Ok((path, mount))
        };
        let devices = DEVICES.into_iter().map(device).collect::<Result<_>>()?;

        attach(&size_system, &path_of(&size_folder))?;
        let mut size_files = Vec::new();
        for file in size.files() {
            for path in file.paths() {
                size_files.push((*path, clone_mount(&path_of(&size_system).join(file.name()))?));
            }
        }
        Ok(Self { folders, controllers: handles.controllers, devices, size_files })
    }

    pub(super) fn attach(self) -> Result<()> {
        for (path, mount) in &self.folders {
            attach_folder(mount, Path::new(path))?;
        }
        let settings = Path::new("/proc/sys");
        attach(&clone_mount(settings)?, settings)?;
        make_read_only(settings)?;
        // If the gateway is not root, the sandbox's root owns its cgroup, and could raise its own
        // limits through a writable mount.
        for (path, mount) in &self.controllers {
            attach_folder(mount, path)?;
            make_read_only(path)?;
        }
        for (path, mount) in &self.devices {
            File::create_new(path)?;
            attach(mount, path)?;
        }
        for (path, mount) in &self.size_files {
            attach(mount, Path::new(path))?;
        }
        Ok(DEVICE_LINKS.iter().try_for_each(|(link, target)| symlink(target, link))?)
    }
}

/// Creates the file system that holds the sandbox's versions of `/proc/meminfo` and the like.
/// Without FUSE, they keep the values that they have now.
fn size_file_system(fuse: Option<File>, size: &mut Size, keeper: &OwnedFd) -> Result<OwnedFd> {
    let served = fuse.and_then(|device| {
        let number = device.as_raw_fd().to_string();
        let owners = [("user_id", "0"), ("group_id", "0"), ("allow_other", "")];
        let options = [&[("fd", &*number), ("rootmode", "40000")], &owners[..]].concat();
        Some((new_mount("fuse", &options, READ_ONLY).ok()?, device))
    });
    fd_passing::send(keeper, served.as_ref().map(|(_, device)| device.as_fd()))?;
    if let Some((mount, _)) = served {
        return Ok(mount);
    }
    let mount = new_mount("tmpfs", &[("size", "1m")], NO_EXEC)?;
    for file in size.files() {
        fs::write(path_of(&mount).join(file.name()), size.text_of(*file))?;
    }
    Ok(mount)
}

fn make_read_only(mount: &Path) -> Result<()> {
    // In a user namespace, a remount must repeat these flags.
    let kept = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    let kept = MountFlags::from_bits_retain((statvfs(mount)?.f_flag & kept).bits() as u32);
    mount_remount(mount, kept | MountFlags::BIND | MountFlags::RDONLY, "")
        .with_context(|| format!("cannot make {} read-only", mount.display()))
}
