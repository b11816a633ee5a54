//! Keeps the machine from running out of memory, disk or process ids.
//!
//! Sandboxes reserve nothing, so together they can use more than the machine has. When a resource
//! runs low, new starts are refused first. If the shortage gets worse, the sandbox that uses the
//! most of the resource is evicted.

use std::{
    cmp::Reverse,
    io,
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use futures::future::join_all;
use parking_lot::Mutex;
use rustix::process::Signal;
use sandgate_jail::{
    MemoryUse, Processes, Resource, ResourceLevel, Task, number_after, read_number,
};
use sandgate_link::calls::shortage_signal;
use tokio::runtime::Handle;

use super::{
    runtime::Runtime,
    sandbox::{Marker, Sandbox},
    supplies,
};
use crate::{BackendError, error::Result};

const MIN_INTERVAL: Duration = Duration::from_millis(5);
const MAX_INTERVAL: Duration = Duration::from_millis(500);
/// How long to wait before looking again at a shortage that no sandbox caused, unless the shortage
/// gets worse.
const RETRY_AFTER: Duration = Duration::from_secs(2);
const DISKS_MEASURED_AT_ONCE: usize = 8;

pub(super) struct Monitor {
    /// The latest figures for memory and process ids, which take too long to read at each start.
    latest: Arc<Mutex<Vec<ResourceLevel>>>,
}

impl Monitor {
    /// Starts the monitor on dedicated threads, because it matters most when the gateway is busy
    /// and cannot create new threads. The threads end when `runtime` is dropped.
    pub(super) fn start(runtime: &Arc<Runtime>) -> io::Result<Self> {
        let latest = Arc::new(Mutex::new(memory_and_pids(runtime)));
        let shared = latest.clone();
        ResourceWatcher::spawn(runtime, move |runtime| {
            let supplies = memory_and_pids(runtime);
            shared.lock().clone_from(&supplies);
            supplies
        })?;
        // The disk has its own thread, because measuring files is slow and must not delay an
        // eviction for memory.
        ResourceWatcher::spawn(runtime, |runtime| runtime.storage.supplies().unwrap_or_default())?;
        Ok(Self { latest })
    }

    pub(super) fn check_capacity(&self) -> Result<()> {
        match self.latest.lock().iter().find(|supply| !supply.allows_starts()) {
            Some(low) => Err(BackendError::no_capacity(format_args!(
                "the machine is short of {}",
                low.resource
            ))),
            None => Ok(()),
        }
    }
}

fn memory_and_pids(runtime: &Runtime) -> Vec<ResourceLevel> {
    let parent = runtime.cgroups.parent();
    [supplies::memory(parent), supplies::pids(parent.map(|parent| parent.pids_folder()))].concat()
}

struct ResourceWatcher<F> {
    read: F,
    runtime: Weak<Runtime>,
    tasks: Handle,
    /// The resources that had run out at the last reading.
    exhausted: Vec<Resource>,
    /// The last shortage for which no sandbox was evicted.
    unresolved: Option<(ResourceLevel, Instant)>,
}

impl<F: Fn(&Runtime) -> Vec<ResourceLevel> + Send + 'static> ResourceWatcher<F> {
    fn spawn(runtime: &Arc<Runtime>, read: F) -> io::Result<()> {
        let (runtime, tasks) = (Arc::downgrade(runtime), Handle::current());
        let mut watcher = Self { read, runtime, tasks, exhausted: Vec::new(), unresolved: None };
        let run = move || {
            while let Some(wait) = watcher.runtime.upgrade().map(|runtime| watcher.check(&runtime))
            {
                thread::sleep(wait);
            }
        };
        thread::Builder::new().name("monitor".into()).spawn(run).map(drop)
    }

    /// Handles any shortage, and returns how soon a resource could run short.
    fn check(&mut self, runtime: &Arc<Runtime>) -> Duration {
        let supplies = self.read_and_report(runtime);
        if let Some(short) = supplies.iter().find(|supply| supply.is_short() && self.is_due(supply))
        {
            let evicted =
                self.tasks.clone().block_on(self.resolve_shortage(runtime, short.resource));
            if let Err(error) = &evicted {
                tracing::warn!(%error, resource = %short.resource, "no sandbox could be evicted");
            }
            self.unresolved = (!evicted.unwrap_or(false)).then(|| (*short, Instant::now()));
        }
        let until_short = |supply: &ResourceLevel| {
            let spare = supply.free.saturating_sub(supply.reserve());
            Duration::from_secs_f64(spare as f64 / supply.resource.top_rate() as f64)
        };
        supplies.iter().map(until_short).fold(MAX_INTERVAL, Duration::min).max(MIN_INTERVAL)
    }

    fn is_due(&self, now: &ResourceLevel) -> bool {
        self.unresolved.is_none_or(|(before, at)| {
            before.resource != now.resource
                || now.free < before.free / 2
                || at.elapsed() > RETRY_AFTER
        })
    }

    /// Reads the supplies, and signals the sandbox agents when a resource has just run out. They
    /// could not find this out later, because the resource may be available again before their
    /// commands end.
    fn read_and_report(&mut self, runtime: &Runtime) -> Vec<ResourceLevel> {
        let supplies = (self.read)(runtime);
        let exhausted =
            Vec::from_iter(supplies.iter().filter(|it| it.is_exhausted()).map(|it| it.resource));
        for resource in exhausted.iter().filter(|resource| !self.exhausted.contains(resource)) {
            let signal = match resource {
                Resource::Disk | Resource::Inodes => shortage_signal::DISK,
                Resource::Pids => shortage_signal::PIDS,
                // The kernel counts its out-of-memory kills, and the sandbox agent reads that
                // counter.
                Resource::Memory => continue,
            };
            let running = runtime
                .all_on_machine()
                .into_iter()
                .filter(|sandbox| !sandbox.has_marker(Marker::Paused));
            for init in running.filter_map(|sandbox| sandbox.init().ok()?) {
                Signal::from_named_raw(signal).map(|signal| init.signal(signal));
            }
        }
        self.exhausted = exhausted;
        supplies
    }

    /// Evicts the sandbox that uses the most of `resource`. Returns true if a sandbox was evicted
    /// or the shortage is over.
    async fn resolve_shortage(
        &mut self,
        runtime: &Arc<Runtime>,
        resource: Resource,
    ) -> io::Result<bool> {
        // Other backends and gateways on this data folder run monitors too, and one eviction may be
        // enough.
        let _lock = runtime.storage.lock_evictions(resource.is_on_disk())?;
        let find_shortage = |watcher: &mut Self| {
            let supplies = watcher.read_and_report(runtime);
            supplies.into_iter().find(|supply| supply.resource == resource && supply.is_short())
        };
        let Some(short) = find_shortage(self) else { return Ok(true) };
        // Measuring can take seconds, during which the resource may run out and become available
        // again.
        let keep_reporting = async {
            loop {
                tokio::time::sleep(MIN_INTERVAL).await;
                self.read_and_report(runtime);
            }
        };
        let usage = tokio::select! {
            usage = usage_by_sandbox(runtime, short) => usage,
            never = keep_reporting => never,
        };
        // If the sandboxes together use less than the reserve, something else on the machine is the
        // cause, and an eviction would not help.
        let are_at_fault = usage.iter().map(|(_, used)| used).sum::<u64>() >= short.reserve();
        let Some((sandbox, used)) =
            usage.into_iter().max_by_key(|(_, used)| *used).filter(|_| are_at_fault)
        else {
            return Ok(false);
        };
        if find_shortage(self).is_none() {
            return Ok(true);
        }
        tracing::warn!(sandbox = %sandbox.id, %resource, used, free = short.free, "evicting");
        let evicted = runtime.evict(&sandbox, resource).await.map_err(io::Error::other)?;
        if evicted && resource.is_on_disk() {
            // The sandbox may have filled the disk while it was being stopped.
            self.read_and_report(runtime);
            runtime.storage.remove_now(&sandbox.changes()).await?;
        }
        Ok(true)
    }
}

/// Measures how much of a resource each sandbox with live processes uses.
async fn usage_by_sandbox(runtime: &Runtime, short: ResourceLevel) -> Vec<(Sandbox, u64)> {
    let with_processes = |sandbox: Sandbox| {
        let processes = Processes::of(sandbox.init().ok()??.pid);
        Some((sandbox, processes))
    };
    let mut sandboxes =
        Vec::from_iter(runtime.all_on_machine().into_iter().filter_map(with_processes));
    if !short.resource.is_on_disk() {
        let measure = |(sandbox, processes): (Sandbox, Processes)| {
            let cgroup = sandbox.record().ok().and_then(|record| record.cgroup);
            let used = match short.resource {
                Resource::Memory => (cgroup
                    .and_then(|own| MemoryUse::of_cgroup(own.memory_folder())))
                .map_or_else(|| processes.memory(), |memory| memory.used),
                _ => (cgroup.and_then(|own| read_number(&own.pids_folder().join("pids.current"))))
                    .unwrap_or_else(|| processes.thread_count()),
            };
            (sandbox, used)
        };
        return sandboxes.into_iter().map(measure).collect();
    }

    // Measure the sandboxes that have written the most first, because the search can end early.
    sandboxes.sort_by_cached_key(|(_, processes)| {
        let written = |pid| number_after(&Processes::read(pid, "io"), "write_bytes:");
        Reverse(processes.iter().filter_map(written).sum::<u64>())
    });
    let mut usage = Vec::new();
    for batch in sandboxes.chunks(DISKS_MEASURED_AT_ONCE) {
        let measure = async |(sandbox, processes): &(Sandbox, Processes)| {
            let task = Task::MeasureDisk { folder: ".".into(), init: processes.init };
            let stdout = runtime.jail.run(&sandbox.folder, task).await.ok()?;
            let [bytes, files] = serde_json::from_slice(&stdout).ok()?;
            Some((sandbox.clone(), if short.resource == Resource::Disk { bytes } else { files }))
        };
        usage.extend(join_all(batch.iter().map(measure)).await.into_iter().flatten());
        let unexplained = usage
            .iter()
            .fold(short.total - short.free, |rest, (_, used)| rest.saturating_sub(*used));
        if usage.iter().any(|(_, used)| *used >= unexplained) {
            break;
        }
    }
    usage
}
