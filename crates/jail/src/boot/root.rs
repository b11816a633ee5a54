//! Mounts a sandbox's files, and moves the init into them.

use std::{
    collections::HashSet,
    env,
    ffi::CString,
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::{
    fs::CWD,
    mount::{MountAttrFlags, MountFlags, UnmountFlags, mount, unmount},
    process::{fchdir, pivot_root},
};
use sandgate_jail::{Ids, Overlay, Root, entry};

use super::mounts::{attach, attach_folder, clone_mount, new_mount, open_folder, subfolder};
use crate::namespaces::path_of;

const OVERLAY_REMEDY: &str = "that takes Linux 5.11 or later, and a data folder on ext4, XFS, Btrfs \
    or, from Linux 6.6, tmpfs";
const MACHINE_REMEDY: &str = "the image `host` cannot share this folder of the machine's; use \
    another image";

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
    pub(super) fn map_owners(&self, namespace: &File) {
        for mount in self.0.iter().flatten() {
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

    pub(super) fn stage(&self) -> Result<Stage> {
        let stage = new_mount("tmpfs", &[], MountAttrFlags::empty())?;
        attach(&stage, &path_of(&self.work))?;
        Ok(Stage(stage))
    }

    /// Makes the overlays this process's root, and lets go of the machine's.
    pub(super) fn enter(self, root: &Root, stage: &Stage) -> Result<()> {
        // Mount options must fit in a page. From here, a folder's name is the number of its descriptor.
        env::set_current_dir("/proc/self/fd")?;
        let mut mounts = Vec::new();
        let parts = root.mounts.iter().zip(self.layers).zip(self.machine.0);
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
        for (overlay, mount) in root.mounts[1..].iter().zip(&inner) {
            attach_folder(mount, &overlay.target)?;
        }
        Ok(())
    }
}

/// A scratch file system to mount things on until the root changes.
pub(super) struct Stage(pub OwnedFd);

impl Stage {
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
