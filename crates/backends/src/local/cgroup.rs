//! CPU, memory and process limits, and the freezer, on both versions of cgroups.
//!
//! Each sandbox gets a cgroup in a folder named `sandgate`. That folder is under the highest cgroup
//! that contains the gateway and that the gateway may write to: the top of the hierarchy for root,
//! and the delegated subtree for a user or a service.

use std::{
    fmt::Display,
    fs::{self, OpenOptions},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::{Access, access};
use sandgate_jail::{Cgroup, number_after, read_number, with_context};
use sandgate_model::{Resources, SandboxId};
use tokio::time::{sleep, timeout};

use super::{storage::if_present, supplies};

const PARENT: &str = "sandgate";
const CPU_PERIOD_US: u64 = 100_000;
const MIN_CPU_QUOTA_US: u64 = 1000;
const POLL_INTERVAL: Duration = Duration::from_millis(1);
const FREEZE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Cgroups {
    parent: Option<Cgroup>,
    /// Keeps this backend's cgroups apart from those of others on the machine.
    owner: String,
}

impl Cgroups {
    pub(super) fn find(owner: String) -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let mount = Path::new(supplies::CGROUP_MOUNT);
        let unified = mount.join("cgroup.controllers").exists();
        let parent = if unified { parent_v2(mount, &own) } else { parent_v1(mount, &own) };
        let parent =
            parent.and_then(|parent| limit_all_processes(parent.pids_folder()).map(|()| parent));
        let parent =
            parent.inspect_err(|error| tracing::debug!(%error, "no cgroup is usable")).ok();
        Self { parent, owner }
    }

    /// The cgroup that holds all sandboxes.
    pub(super) fn parent(&self) -> Option<&Cgroup> {
        self.parent.as_ref()
    }

    pub(super) fn limitation(&self) -> Option<&'static str> {
        match &self.parent {
            None => Some(
                "no cgroup is writable, so CPU is not limited, memory is limited for each process and \
                 not in total, and a pause uses SIGSTOP: run the gateway as root, or under \
                 `systemd-run --user --scope -p Delegate=yes`",
            ),
            Some(Cgroup::V2(parent)) if !parent.join("cpu.max").exists() => Some(
                "CPU is not limited: add `Delegate=cpu memory pids` to systemd's user@.service",
            ),
            Some(_) => None,
        }
    }

    pub(super) fn cgroup_for(&self, sandbox: &SandboxId) -> Option<Cgroup> {
        let name = format!("{sandbox}-{}", self.owner);
        Some(match self.parent.as_ref()? {
            Cgroup::V1 { memory, cpu, pids, freezer } => Cgroup::V1 {
                memory: memory.join(&name),
                cpu: cpu.join(&name),
                pids: pids.join(&name),
                freezer: freezer.join(&name),
            },
            Cgroup::V2(parent) => Cgroup::V2(parent.join(name)),
        })
    }
}

/// Limits all sandboxes together to three quarters of the machine's process ids. The rest is left
/// for the gateway and other programs.
fn limit_all_processes(parent: &Path) -> io::Result<()> {
    let total = supplies::pids(parent.parent()).iter().map(|supply| supply.total).min();
    total.map_or(Ok(()), |total| set(parent, "pids.max", total / 4 * 3))
}

fn parent_v1(mount: &Path, own: &str) -> io::Result<Cgroup> {
    let parent = |controller| {
        let parent = highest_writable(&mount.join(controller), own, controller)?.join(PARENT);
        fs::create_dir_all(&parent).map(|()| parent)
    };
    Ok(Cgroup::V1 {
        memory: parent("memory")?,
        cpu: parent("cpu")?,
        pids: parent("pids")?,
        freezer: parent("freezer")?,
    })
}

fn parent_v2(mount: &Path, own: &str) -> io::Result<Cgroup> {
    let top = highest_writable(mount, own, "")?;
    if blocks_service_restart(&top) {
        tracing::warn!(
            "systemd cannot restart this service while a sandbox lives: add `DelegateSubgroup=gateway` to its unit"
        );
    }
    // A cgroup may have processes or enable controllers for its children, but not both. The
    // exception is the machine's root cgroup, which has no `cgroup.type`.
    if top.join("cgroup.type").exists() {
        let leaf = top.join("gateway");
        for pid in fs::read_to_string(top.join("cgroup.procs"))?.lines() {
            fs::create_dir_all(&leaf)?;
            // The process may have exited. If it is still in `top`, enabling the controllers fails
            // below.
            set(&leaf, "cgroup.procs", pid).ok();
        }
    }
    let parent = top.join(PARENT);
    fs::create_dir_all(&parent)?;
    for folder in [&top, &parent] {
        set(folder, "cgroup.subtree_control", "+memory +pids")?;
        set(folder, "cgroup.subtree_control", "+cpu").ok();
    }
    Ok(Cgroup::V2(parent))
}

/// Whether `top` is a service's cgroup into which systemd starts the gateway directly. Once that cgroup has
/// controllers enabled for sandboxes it can take no process, so the next start fails.
fn blocks_service_restart(top: &Path) -> bool {
    let processes = fs::read_to_string(top.join("cgroup.procs")).unwrap_or_default();
    top.extension().is_some_and(|kind| kind == "service")
        && processes.lines().any(|pid| pid.parse() == Ok(std::process::id()))
}

/// `own` is the text of `/proc/self/cgroup`. For cgroup v2, `controller` is the empty string.
fn highest_writable(mount: &Path, own: &str, controller: &str) -> io::Result<PathBuf> {
    let path = own.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then_some(path)
    });
    let own = mount.join(path.ok_or(io::ErrorKind::Unsupported)?.trim_start_matches('/'));
    let writable = |folder: &&Path| {
        folder.starts_with(mount) && access(folder.join("cgroup.procs"), Access::WRITE_OK).is_ok()
    };
    Ok(own.ancestors().filter(writable).last().ok_or(io::ErrorKind::PermissionDenied)?.into())
}

pub(super) fn create(cgroup: &Cgroup, resources: &Resources, max_processes: u32) -> io::Result<()> {
    cgroup.folders().into_iter().try_for_each(fs::create_dir_all)?;
    let millicpus = u64::from(resources.burst_millicpus.unwrap_or(resources.millicpus));
    let quota = (millicpus * CPU_PERIOD_US / 1000).max(MIN_CPU_QUOTA_US);
    let bytes = resources.memory.0;
    // The files for swap are missing where the kernel does not account for it.
    match cgroup {
        Cgroup::V1 { memory, cpu, pids, .. } => {
            set(memory, "memory.limit_in_bytes", bytes)?;
            if_present(set(memory, "memory.memsw.limit_in_bytes", bytes))?;
            match set(cpu, "cpu.cfs_quota_us", quota) {
                // An ancestor cgroup has a lower quota, which applies instead.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                other => other?,
            }
            set(pids, "pids.max", max_processes)
        }
        Cgroup::V2(folder) => {
            set(folder, "memory.max", bytes)?;
            if_present(set(folder, "memory.swap.max", 0))?;
            if_present(set(folder, "cpu.max", format_args!("{quota} {CPU_PERIOD_US}")))?;
            set(folder, "pids.max", max_processes)
        }
    }
}

/// Removes a cgroup, waiting for any processes that are still exiting.
pub(super) async fn remove(cgroup: &Cgroup) -> io::Result<()> {
    for folder in cgroup.folders() {
        while let Err(error) = if_present(tokio::fs::remove_dir(folder).await) {
            if error.kind() != io::ErrorKind::ResourceBusy {
                return Err(error);
            }
            sleep(POLL_INTERVAL).await;
        }
    }
    Ok(())
}

/// Returns once every process has stopped.
pub(super) async fn freeze(cgroup: &Cgroup) -> io::Result<()> {
    let (folder, control, order, state, frozen) = match cgroup {
        Cgroup::V1 { freezer, .. } => {
            (freezer, "freezer.state", "FROZEN", "freezer.state", "FROZEN")
        }
        Cgroup::V2(folder) => (folder, "cgroup.freeze", "1", "cgroup.events", "frozen 1"),
    };
    let freeze = async {
        // cgroup v1 can miss a process that is forking, so the request is repeated.
        loop {
            set(folder, control, order)?;
            if fs::read_to_string(folder.join(state))?.lines().any(|line| line == frozen) {
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
        }
    };
    timeout(FREEZE_TIMEOUT, freeze)
        .await
        .map_err(|_| io::Error::other("a process would not stop"))?
}

pub(super) fn thaw(cgroup: &Cgroup) -> io::Result<()> {
    match cgroup {
        Cgroup::V1 { freezer, .. } => set(freezer, "freezer.state", "THAWED"),
        Cgroup::V2(folder) => set(folder, "cgroup.freeze", 0),
    }
}

/// Whether the cgroup has ever reached its own memory limit. Returns `None` unless the kernel has
/// killed one of the cgroup's processes for lack of memory.
pub(super) fn oom_kill_was_at_own_limit(cgroup: &Cgroup) -> Option<bool> {
    let counters = fs::read_to_string(cgroup.oom_counter()).ok()?;
    number_after(&counters, "oom_kill").filter(|kills| *kills > 0)?;
    let failures = ["memory.failcnt", "memory.memsw.failcnt"]
        .map(|file| read_number(&cgroup.memory_folder().join(file)));
    Some(
        failures
            .into_iter()
            .chain([number_after(&counters, "oom")])
            .flatten()
            .any(|count| count > 0),
    )
}

fn set(folder: &Path, file: &str, value: impl Display) -> io::Result<()> {
    let mut control = OpenOptions::new().write(true).open(folder.join(file))?;
    control.write_all(value.to_string().as_bytes()).map_err(|error| with_context(file, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_service_without_a_subgroup_cannot_restart() {
        let mount = tempfile::tempdir().unwrap();
        let blocks = |unit: &str, processes: &str| {
            let top = mount.path().join(unit);
            fs::create_dir_all(&top).unwrap();
            fs::write(top.join("cgroup.procs"), processes).unwrap();
            blocks_service_restart(&top)
        };
        let own = format!("{}\n", std::process::id());
        assert!(blocks("sandgate.service", &own));
        assert!(!blocks("sandgate.service", ""));
        assert!(!blocks("run-1.scope", &own));
    }

    #[test]
    fn the_highest_of_the_gateways_own_cgroups_is_chosen() {
        let mount = tempfile::tempdir().unwrap();
        for folder in ["user", "user/app", "other"] {
            fs::create_dir(mount.path().join(folder)).unwrap();
            fs::write(mount.path().join(folder).join("cgroup.procs"), "").unwrap();
        }
        let own = "3:cpuset:/\n2:cpu,cpuacct:/other\n0::/user/app\n";
        let chosen = |controller| highest_writable(mount.path(), own, controller).ok();
        assert_eq!(chosen(""), Some(mount.path().join("user")));
        assert_eq!(chosen("cpu"), Some(mount.path().join("other")));
        assert_eq!(chosen("cpuset"), None);
        assert_eq!(chosen("memory"), None);
    }
}
