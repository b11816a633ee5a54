//! Builds a sandbox's mounts, and moves the init into them.

use std::{
    collections::HashSet,
    env,
    ffi::CString,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::symlink,
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::{
    fs::{CWD, Mode, OFlags, mkdirat, openat},
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags,
        UnmountFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen, mount, move_mount,
        open_tree, unmount,
    },
    process::{Pid, fchdir, pivot_root},
};
use sandgate_jail::{Cgroup, Ids, Overlay, Plan, Root, entry};

use crate::namespaces::path_of;

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

const OVERLAY_REMEDY: &str = "that takes Linux 5.11 or later, and a data folder on ext4, XFS, Btrfs \
    or, from Linux 6.6, tmpfs";
const MACHINE_REMEDY: &str = "the image `host` cannot share this folder of the machine's; use \
    another image";
const PROC_REMEDY: &str = "the gateway's own /proc and /sys must have no part masked; run a container \
    with --privileged";

/// For each overlay, a private mount of the machine's folder beneath it. Only root gets these.
pub(super) struct MachineFolders(Vec<Option<OwnedFd>>);

impl MachineFolders {
    pub(super) fn detach(root: &Root, ids: Ids) -> Self {
        let detach = |overlay: &Overlay| {
            let wanted = overlay.over_machine && matches!(ids, Ids::Shifted { .. });
            wanted.then(|| clone_mount(&overlay.target).ok()).flatten()
        };
        Self(root.mounts.iter().map(detach).collect())
    }

    /// Shows root's files as those of the sandbox's root, which may then change its copy of them.
    /// A file system that cannot do this stays readable.
    #[expect(unsafe_code, reason = "rustix has no mount_setattr")]
    pub(super) fn map_owners(self, init: Pid) -> io::Result<()> {
        for mount in self.0.iter().flatten() {
            let namespace = File::open(format!("/proc/{init}/ns/user"))?;
            let attributes = libc::mount_attr {
                attr_set: libc::MOUNT_ATTR_IDMAP,
                attr_clr: 0,
                propagation: 0,
                userns_fd: namespace.as_raw_fd() as u64,
            };
            let (mount, size) = (mount.as_raw_fd(), size_of_val(&attributes));
            // SAFETY: the kernel only reads the path and the attributes, which outlive the call.
            unsafe {
                let (call, flags) = (libc::SYS_mount_setattr, libc::AT_EMPTY_PATH);
                libc::syscall(call, mount, c"".as_ptr(), flags, &attributes, size);
            }
        }
        Ok(())
    }
}

/// The open folders that a root is made from.
pub(super) struct Sources {
    data_folder: PathBuf,
    changes: OwnedFd,
    work: OwnedFd,
    layers: Vec<Vec<OwnedFd>>,
    machine: MachineFolders,
}

impl Sources {
    pub(super) fn open(root: &Root, folder: &Path, machine: MachineFolders) -> Result<Self> {
        let open_layers = |overlay: &Overlay| {
            // An image may repeat a layer, which overlayfs refuses. The upper one covers the other.
            let mut seen = HashSet::new();
            let distinct = overlay.layers.iter().filter(|layer| seen.insert(*layer));
            distinct.map(|layer| open_folder(CWD, layer)).collect()
        };
        Ok(Self {
            data_folder: env::current_dir()?,
            changes: open_folder(CWD, folder.join(entry::CHANGES))?,
            work: open_folder(CWD, folder.join(entry::WORK))?,
            layers: root.mounts.iter().map(open_layers).collect::<Result<_>>()?,
            machine,
        })
    }

    /// Makes the overlays this process's root, and lets go of the machine's.
    pub(super) fn enter(self, plan: &Plan) -> Result<Special> {
        let special = Special::prepare(plan)?;
        let stage = Stage::over(&self.work)?;
        // Mount options must fit in a page. From here, a folder's name is the number of its descriptor.
        env::set_current_dir("/proc/self/fd")?;
        let mut mounts = Vec::new();
        let parts = plan.root.mounts.iter().zip(self.layers).zip(self.machine.0);
        for (index, ((overlay, mut layers), detached)) in parts.enumerate() {
            let mut remedy = OVERLAY_REMEDY;
            if overlay.over_machine {
                let holds_layers = self.data_folder.starts_with(&overlay.target);
                layers.push(stage.machine_folder(
                    index,
                    &overlay.target,
                    detached,
                    holds_layers,
                )?);
                remedy = MACHINE_REMEDY;
            }
            let name = index.to_string();
            let (upper, work) = (subfolder(&self.changes, &name)?, subfolder(&self.work, &name)?);
            // `volatile` spares each stop a flush of the whole disk.
            let options = format!(
                "upperdir={},workdir={},userxattr,volatile,",
                upper.as_raw_fd(),
                work.as_raw_fd()
            );
            let mounted = stage.overlay(&name, &layers, &options);
            let target = overlay.target.display();
            mounts.push(mounted.with_context(|| format!("cannot mount {target}: {remedy}"))?);
        }

        let inner = mounts[1..].iter().map(|mount| clone_mount(&path_of(mount)));
        let inner = inner.collect::<io::Result<Vec<_>>>()?;
        fchdir(&mounts[0])?;
        pivot_root(".", ".").context("cannot change the root")?;
        unmount(".", UnmountFlags::DETACH)?;
        env::set_current_dir("/")?;
        for (overlay, mount) in plan.root.mounts[1..].iter().zip(&inner) {
            attach_folder(mount, &overlay.target)?;
        }
        Ok(special)
    }
}

/// A scratch file system to mount things on until the root changes.
struct Stage(OwnedFd);

impl Stage {
    fn over(folder: &OwnedFd) -> Result<Self> {
        let stage = new_mount("tmpfs", &[], MountAttrFlags::empty())?;
        attach(&stage, &path_of(folder))?;
        Ok(Self(stage))
    }

    fn machine_folder(
        &self,
        index: usize,
        path: &Path,
        detached: Option<OwnedFd>,
        holds_layers: bool,
    ) -> Result<OwnedFd> {
        let folder = match detached {
            Some(mount) => {
                attach(&mount, &path_of(&subfolder(&self.0, &format!("machine-{index}"))?))?;
                mount
            }
            None => open_folder(CWD, path)?,
        };
        if !holds_layers {
            return Ok(folder);
        }
        // Overlayfs refuses a layer that lies inside another, but not one inside a view of another.
        let layers = [subfolder(&self.0, "empty")?, folder];
        self.overlay(&format!("view-{index}"), &layers, "userxattr,").context(MACHINE_REMEDY)
    }

    fn overlay(&self, name: &str, layers: &[OwnedFd], options: &str) -> Result<OwnedFd> {
        let layers: Vec<_> = layers.iter().map(|layer| layer.as_raw_fd().to_string()).collect();
        let options = CString::new(format!("{options}lowerdir={}", layers.join(":")))?;
        let point = subfolder(&self.0, name)?;
        mount("overlay", path_of(&point), "overlay", MountFlags::NODEV, options.as_c_str())?;
        open_folder(&self.0, name)
    }
}

/// The kernel's file systems and devices. They can only be made while the machine's are in view.
pub(super) struct Special {
    folders: Vec<(&'static str, OwnedFd)>,
    devices: Vec<(PathBuf, OwnedFd)>,
}

impl Special {
    fn prepare(plan: &Plan) -> Result<Self> {
        let plain = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        let inert = plain | MountAttrFlags::MOUNT_ATTR_NOEXEC;
        let read_only = inert | MountAttrFlags::MOUNT_ATTR_RDONLY;
        // No process can be killed to free shared memory, so it must never fill the limit.
        let shared_bytes = (plan.memory_bytes / 2).to_string();
        let terminals = [("ptmxmode", "0666"), ("mode", "0620"), ("max", "256")];
        let mut folders = vec![
            ("/dev", new_mount("tmpfs", &[("mode", "755"), ("size", "1m")], plain)?),
            ("/dev/pts", new_mount("devpts", &terminals, MountAttrFlags::MOUNT_ATTR_NOSUID)?),
            ("/dev/shm", new_mount("tmpfs", &[("size", &shared_bytes)], plain)?),
            ("/sys", new_mount("sysfs", &[], read_only).context(PROC_REMEDY)?),
        ];
        if let Some(Cgroup::V2(_)) = plan.cgroup {
            // Runtimes size their heaps and thread pools by what they read here.
            folders.push(("/sys/fs/cgroup", new_mount("cgroup2", &[], read_only)?));
        }
        folders.push(("/proc", new_mount("proc", &[], inert).context(PROC_REMEDY)?));
        let device = |name| {
            let path = Path::new("/dev").join(name);
            let mount = clone_mount(&path).with_context(|| format!("cannot share /dev/{name}"))?;
            Ok((path, mount))
        };
        Ok(Self { folders, devices: DEVICES.into_iter().map(device).collect::<Result<_>>()? })
    }

    pub(super) fn attach(self) -> Result<()> {
        for (path, mount) in &self.folders {
            attach_folder(mount, Path::new(path))?;
        }
        for (path, mount) in &self.devices {
            File::create_new(path)?;
            attach(mount, path)?;
        }
        Ok(DEVICE_LINKS.iter().try_for_each(|(link, target)| symlink(target, link))?)
    }
}

fn open_folder(parent: impl AsFd, path: impl AsRef<Path>) -> Result<OwnedFd> {
    let (path, flags) = (path.as_ref(), OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC);
    openat(parent, path, flags, Mode::empty())
        .with_context(|| format!("cannot open {}", path.display()))
}

fn subfolder(parent: &OwnedFd, name: &str) -> Result<OwnedFd> {
    match mkdirat(parent, name, Mode::from(0o755)) {
        Ok(()) | Err(rustix::io::Errno::EXIST) => open_folder(parent, name),
        Err(error) => Err(error).context("cannot write to the data folder"),
    }
}

fn new_mount(kind: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> Result<OwnedFd> {
    let create = || {
        let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "source", kind)?;
        options.iter().try_for_each(|(key, value)| fsconfig_set_string(&context, *key, *value))?;
        fsconfig_create(&context)?;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)
    };
    create().with_context(|| format!("cannot mount {kind}"))
}

fn clone_mount(path: &Path) -> io::Result<OwnedFd> {
    Ok(open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?)
}

fn attach(mount: &OwnedFd, target: &Path) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    move_mount(mount, "", CWD, target, flags)
        .with_context(|| format!("cannot mount {}", target.display()))
}

fn attach_folder(mount: &OwnedFd, target: &Path) -> Result<()> {
    fs::create_dir_all(target).with_context(|| format!("cannot make {}", target.display()))?;
    attach(mount, target)
}
