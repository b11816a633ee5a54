//! The promises of `docs/guarantees.md`, under faults. It needs Postgres; `.ci/faults` runs it.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod crashes;
mod database;
mod database_copies;
mod impostors;
mod nodes;
mod outages;
mod signed_urls;
mod silent_reads;
mod soak;
mod unfinished_builds;
mod unfinished_snapshots;
mod workloads;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rustix::process::{Pid, Signal, kill_process};
use sandgate_harness::{Builder, E2bStandIn, Gateway};

const OPEN_INTERVALS: &str = "SELECT COUNT(*) FROM cost_intervals WHERE ended_at IS NULL";

fn on_local() -> Builder {
    Gateway::builder().backends("[backends.local]\nkind = 'local'")
}

/// The stand-in adds no faults of its own.
async fn on_e2b() -> (Builder, Arc<E2bStandIn>) {
    let stand_in = E2bStandIn::start().await;
    stand_in.proxy.flaky.store(false, Relaxed);
    (Gateway::builder().backends("").e2b("cloud", &stand_in), stand_in)
}

/// The local backend's folder, which has one for each machine.
fn machines(gateway: &Gateway) -> PathBuf {
    let mut backends = fs::read_dir(gateway.data_dir().join("local/sandboxes")).unwrap();
    backends.next().unwrap().unwrap().path()
}

fn machine_count(gateway: &Gateway) -> usize {
    fs::read_dir(machines(gateway)).unwrap().count()
}

/// A line of the gateway's `/proc/PID/status`, such as `VmRSS`.
fn memory_mib(gateway: &Gateway, line: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", gateway.pid())).unwrap();
    let mut words = status.split_once(&format!("{line}:")).unwrap().1.split_whitespace();
    words.next().unwrap().parse::<u64>().unwrap() >> 10
}

/// Kills a local sandbox from outside.
fn kill_agent(machine: &Path) {
    let pid = fs::read_to_string(machine.join("init")).unwrap().trim().parse().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
}
