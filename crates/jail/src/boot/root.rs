//! Mounts a sandbox's root file system, and makes it the init's root.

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

const OVERLAY_HINT: &str = "that takes Linux 5.11 or later, and a data folder on ext4, XFS, Btrfs \
    or, from Linux 6.6, tmpfs";
const MACHINE_HINT: &str = "the image `host` cannot share this folder of the machine's; use \
    another image";

/// For each overlay, a private mount of the machine's folder that lies beneath it. Only a gateway
/// that runs as root can create these mounts.
pub(super) struct MachineFolders(Vec<Option<OwnedFd>>);

impl MachineFolders {
    pub(super) fn detach(root: &Root, ids: Ids) -> Self {
        let detach = |overlay: &Overlay| {
            let wanted = overlay.over_machine && matches!(ids, Ids::Shifted { .. });
            wanted.then(|| clone_mount(&overlay.target).ok()).flatten()
        };
        Self(root.mounts.iter().map(detach).collect())
    }

    /// Makes files of the machine's root appear to belong to the sandbox's root, which may then
    /// change its copies of them. A file system that does not support id mapping stays readable.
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

/// The open folders from which the root file system is built.
pub(super) struct RootSources {
    data_folder: PathBuf,
    changes: OwnedFd,
    work: OwnedFd,
    layers: Vec<Vec<OwnedFd>>,
    machine: MachineFolders,
}

impl RootSources {
    pub(super) fn open(root: &Root, folder: &Path, machine: MachineFolders) -> Result<Self> {
        let open_layers = |overlay: &Overlay| {
            // An image may repeat a layer, which overlayfs refuses. Keep the upper copy, since it
            // hides the lower.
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

    pub(super) fn stage(&self) -> Result<StagingMount> {
        let stage = new_mount("tmpfs", &[], MountAttrFlags::empty())?;
        attach(&stage, &path_of(&self.work))?;
        Ok(StagingMount(stage))
    }

    /// Mounts the overlays, makes them this process's root, and unmounts the machine's root.
    pub(super) fn enter(self, root: &Root, stage: &StagingMount) -> Result<()> {
        // Mount options must fit in a page. In this directory, a folder's path is just its
        // descriptor number.
        env::set_current_dir("/proc/self/fd")?;
        let mut mounts = Vec::new();
        let parts = root.mounts.iter().zip(self.layers).zip(self.machine.0);
        for (index, ((overlay, mut layers), detached)) in parts.enumerate() {
            let mut hint = OVERLAY_HINT;
            if overlay.over_machine {
                let holds_layers = self.data_folder.starts_with(&overlay.target);
                layers.push(stage.machine_folder(
                    index,
                    &overlay.target,
                    detached,
                    holds_layers,
                )?);
                hint = MACHINE_HINT;
            }
            let name = index.to_string();
            let (upper, work) = (subfolder(&self.changes, &name)?, subfolder(&self.work, &name)?);
            // Without `volatile`, each stop would flush the whole disk.
            let options = format!(
                "upperdir={},workdir={},userxattr,volatile,",
                upper.as_raw_fd(),
                work.as_raw_fd()
            );
            let mounted = stage.overlay(&name, &layers, &options);
            let target = overlay.target.display();
            mounts.push(mounted.with_context(|| format!("cannot mount {target}: {hint}"))?);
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

/// A temporary file system that holds mounts until the root changes.
pub(super) struct StagingMount(pub OwnedFd);

impl StagingMount {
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
        // Overlayfs refuses a layer that lies inside another layer, unless the outer layer is
        // wrapped in an overlay of its own.
        let layers = [subfolder(&self.0, "empty")?, folder];
        self.overlay(&format!("view-{index}"), &layers, "userxattr,").context(MACHINE_HINT)
    }

    fn overlay(&self, name: &str, layers: &[OwnedFd], options: &str) -> Result<OwnedFd> {
        let layers: Vec<_> = layers.iter().map(|layer| layer.as_raw_fd().to_string()).collect();
        let options = CString::new(format!("{options}lowerdir={}", layers.join(":")))?;
        let point = subfolder(&self.0, name)?;
        mount("overlay", path_of(&point), "overlay", MountFlags::NODEV, options.as_c_str())?;
        open_folder(&self.0, name)
    }
}
