//! Keeps the machine from running out of memory, disk or process ids.
//!
//! Sandboxes reserve nothing, so together they can ask for more than there is. As a resource runs low,
//! starts are refused first. Then the sandbox that uses the most of it is evicted.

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
use sandgate_jail::{MemoryUse, Processes, Resource, Supply, Task, number_after, read_number};
use sandgate_link::calls::shortage_signal;
use tokio::runtime::Handle;

use super::{
    runtime::Runtime,
    sandbox::{Mark, Sandbox},
    supplies,
};
use crate::{BackendError, error::Result};

const SHORTEST_WAIT: Duration = Duration::from_millis(5);
const LONGEST_WAIT: Duration = Duration::from_millis(500);
/// How long a shortage that no sandbox has caused is left alone, unless it gets worse.
const RETRY_AFTER: Duration = Duration::from_secs(2);
const DISKS_MEASURED_AT_ONCE: usize = 8;

pub(super) struct Monitor {
    /// The latest figures for memory and process ids, which take too long to read at each start.
    latest: Arc<Mutex<Vec<Supply>>>,
}

impl Monitor {
    /// It has threads of its own, since it matters most when the gateway is busy and cannot make any.
    /// They end when `runtime` does.
    pub(super) fn start(runtime: &Arc<Runtime>) -> io::Result<Self> {
        let latest = Arc::new(Mutex::new(memory_and_pids(runtime)));
        let shared = latest.clone();
        Watch::spawn(runtime, move |runtime| {
            let supplies = memory_and_pids(runtime);
            shared.lock().clone_from(&supplies);
            supplies
        })?;
        // Measuring files is slow, and must not hold up an eviction for memory.
        Watch::spawn(runtime, |runtime| runtime.storage.supplies().unwrap_or_default())?;
        Ok(Self { latest })
    }

    pub(super) fn require_room(&self) -> Result<()> {
        match self.latest.lock().iter().find(|supply| !supply.allows_starts()) {
            Some(low) => Err(BackendError::no_capacity(format_args!(
                "the machine is short of {}",
                low.resource
            ))),
            None => Ok(()),
        }
    }
}

fn memory_and_pids(runtime: &Runtime) -> Vec<Supply> {
    let parent = runtime.cgroups.parent();
    [supplies::memory(parent), supplies::pids(parent.map(|parent| parent.pids_folder()))].concat()
}

struct Watch<F> {
    read: F,
    runtime: Weak<Runtime>,
    tasks: Handle,
    /// The resources that had run out at the last reading.
    exhausted: Vec<Resource>,
    /// The last shortage for which no sandbox was evicted.
    unrelieved: Option<(Supply, Instant)>,
}

impl<F: Fn(&Runtime) -> Vec<Supply> + Send + 'static> Watch<F> {
    fn spawn(runtime: &Arc<Runtime>, read: F) -> io::Result<()> {
        let (runtime, tasks) = (Arc::downgrade(runtime), Handle::current());
        let mut watch = Self { read, runtime, tasks, exhausted: Vec::new(), unrelieved: None };
        let run = move || {
            while let Some(wait) = watch.runtime.upgrade().map(|runtime| watch.check(&runtime)) {
                thread::sleep(wait);
            }
        };
        thread::Builder::new().name("monitor".into()).spawn(run).map(drop)
    }

    /// Returns how long it is until a resource could run short.
    fn check(&mut self, runtime: &Arc<Runtime>) -> Duration {
        let supplies = self.read_and_report(runtime);
        if let Some(short) = supplies.iter().find(|supply| supply.is_short() && self.is_due(supply))
        {
            let evicted = self.tasks.clone().block_on(self.relieve(runtime, short.resource));
            if let Err(error) = &evicted {
                tracing::warn!(%error, resource = %short.resource, "no sandbox could be evicted");
            }
            self.unrelieved = (!evicted.unwrap_or(false)).then(|| (*short, Instant::now()));
        }
        let until_short = |supply: &Supply| {
            let spare = supply.free.saturating_sub(supply.reserve());
            Duration::from_secs_f64(spare as f64 / supply.resource.top_rate() as f64)
        };
        supplies.iter().map(until_short).fold(LONGEST_WAIT, Duration::min).max(SHORTEST_WAIT)
    }

    fn is_due(&self, now: &Supply) -> bool {
        self.unrelieved.is_none_or(|(before, at)| {
            before.resource != now.resource
                || now.free < before.free / 2
                || at.elapsed() > RETRY_AFTER
        })
    }

    /// Tells the agents of a resource that has run out, since it may be back before their commands end.
    fn read_and_report(&mut self, runtime: &Runtime) -> Vec<Supply> {
        let supplies = (self.read)(runtime);
        let exhausted =
            Vec::from_iter(supplies.iter().filter(|it| it.is_exhausted()).map(|it| it.resource));
        for resource in exhausted.iter().filter(|resource| !self.exhausted.contains(resource)) {
            let signal = match resource {
                Resource::Disk | Resource::Inodes => shortage_signal::DISK,
                Resource::Pids => shortage_signal::PIDS,
                // The kernel counts what it kills for memory, and the agent reads that.
                Resource::Memory => continue,
            };
            let running =
                runtime.all_on_machine().into_iter().filter(|sandbox| !sandbox.is(Mark::Paused));
            for init in running.filter_map(|sandbox| sandbox.init().ok()?) {
                Signal::from_named_raw(signal).map(|signal| init.signal(signal));
            }
        }
        self.exhausted = exhausted;
        supplies
    }

    /// Says whether the shortage is over, or a sandbox was evicted for it.
    async fn relieve(&mut self, runtime: &Arc<Runtime>, resource: Resource) -> io::Result<bool> {
        // Other backends and gateways on this data folder watch too, and one eviction may be enough.
        let _turn = runtime.storage.lock_evictions(resource.is_on_disk())?;
        let find_shortage = |watch: &mut Self| {
            let supplies = watch.read_and_report(runtime);
            supplies.into_iter().find(|supply| supply.resource == resource && supply.is_short())
        };
        let Some(short) = find_shortage(self) else { return Ok(true) };
        // Measuring can take seconds, in which the resource may run out and come back.
        let keep_reporting = async {
            loop {
                tokio::time::sleep(SHORTEST_WAIT).await;
                self.read_and_report(runtime);
            }
        };
        let uses = tokio::select! {
            uses = uses_of(runtime, short) => uses,
            never = keep_reporting => never,
        };
        // Otherwise something else on the machine is the cause, and evictions would not help.
        let are_at_fault = uses.iter().map(|(_, used)| used).sum::<u64>() >= short.reserve();
        let Some((sandbox, used)) =
            uses.into_iter().max_by_key(|(_, used)| *used).filter(|_| are_at_fault)
        else {
            return Ok(false);
        };
        if find_shortage(self).is_none() {
            return Ok(true);
        }
        tracing::warn!(sandbox = %sandbox.id, %resource, used, free = short.free, "evicting");
        let evicted = runtime.evict(&sandbox, resource).await.map_err(io::Error::other)?;
        if evicted && resource.is_on_disk() {
            // It may have filled the disk while it was being stopped.
            self.read_and_report(runtime);
            runtime.storage.remove_now(&sandbox.changes()).await?;
        }
        Ok(true)
    }
}

/// What the sandboxes that have processes use of a resource.
async fn uses_of(runtime: &Runtime, short: Supply) -> Vec<(Sandbox, u64)> {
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

    // Those that have written the most come first, since the search can end early.
    sandboxes.sort_by_cached_key(|(_, processes)| {
        let written = |pid| number_after(&Processes::read(pid, "io"), "write_bytes:");
        Reverse(processes.iter().filter_map(written).sum::<u64>())
    });
    let mut uses = Vec::new();
    for batch in sandboxes.chunks(DISKS_MEASURED_AT_ONCE) {
        let measure = async |(sandbox, processes): &(Sandbox, Processes)| {
            let task = Task::MeasureDisk { folder: ".".into(), init: processes.init };
            let printed = runtime.jail.run(&sandbox.folder, task).await.ok()?;
            let [bytes, files] = serde_json::from_slice(&printed).ok()?;
            Some((sandbox.clone(), if short.resource == Resource::Disk { bytes } else { files }))
        };
        uses.extend(join_all(batch.iter().map(measure)).await.into_iter().flatten());
        let unexplained = uses
            .iter()
            .fold(short.total - short.free, |rest, (_, used)| rest.saturating_sub(*used));
        if uses.iter().any(|(_, used)| *used >= unexplained) {
            break;
        }
    }
    uses
}
