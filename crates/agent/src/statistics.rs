//! Measures the sandbox's resource usage. It reads `/proc`, which unlike cgroups looks the same on
//! every backend.

use std::{
    fs,
    time::{Duration, Instant},
};

use rustix::process::Pid;
use sandgate_jail::number_after;
use sandgate_link::{
    Refusal,
    calls::{GetStatistics, Statistics},
};

use crate::{blocking, disk::Disk, process::all_processes};

const SAMPLE: Duration = Duration::from_millis(200);

pub(crate) async fn measure(disk: &Disk, _: GetStatistics) -> Result<Statistics, Refusal> {
    let measuring = blocking::run(|| {
        let (started, before) = (Instant::now(), cpu_time());
        std::thread::sleep(SAMPLE);
        let (elapsed, cpu_time) = (started.elapsed(), cpu_time());
        let memory: Vec<_> = all_processes().map(memory).collect();
        let disk = rustix::fs::statvfs("/")?;
        let (network_received, network_sent) = traffic(&fs::read_to_string("/proc/net/dev")?);
        Ok(Statistics {
            cpus_busy: cpu_time.saturating_sub(before).div_duration_f64(elapsed),
            cpu_time,
            processes: memory.len() as u64,
            memory_used: memory.iter().map(|(used, _)| used).sum(),
            memory_cached: memory.iter().map(|(_, cached)| cached).sum(),
            disk_used: disk.f_blocks.saturating_sub(disk.f_bfree).saturating_mul(disk.f_frsize),
            disk_total: disk.f_blocks.saturating_mul(disk.f_frsize),
            network_received,
            network_sent,
        })
    });
    let measured = futures::try_join!(measuring, disk.count());
    let (mut statistics, own_disk) =
        measured.map_err(|error| Refusal::cannot("measure the sandbox", error))?;
    if let Some(own) = own_disk {
        let free = statistics.disk_total.saturating_sub(statistics.disk_used);
        (statistics.disk_used, statistics.disk_total) =
            (own.bytes, own.limit.unwrap_or(own.bytes + free));
    }
    Ok(statistics)
}

/// Returns an empty string if the process has just ended.
fn read(pid: Pid, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{}/{file}", pid.as_raw_pid())).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// This includes ended processes: their time is added to their parent's, and the agent is every
/// orphan's parent.
fn cpu_time() -> Duration {
    let ticks: u64 = all_processes().map(|pid| cpu_ticks(&read(pid, "stat"))).sum();
    Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
}

fn cpu_ticks(stat: &str) -> u64 {
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let own_and_childrens = after_name.split_whitespace().skip(11).take(4);
    own_and_childrens.filter_map(|ticks| ticks.parse::<u64>().ok()).sum()
}

/// Returns the used and the cached bytes. Shared pages are divided among the processes that share
/// them, except for another user's process, whose `smaps_rollup` cannot be read.
fn memory(pid: Pid) -> (u64, u64) {
    let shares = read(pid, "smaps_rollup");
    let (text, prefix) =
        if shares.contains("Pss_Anon") { (shares, "Pss_") } else { (read(pid, "status"), "Rss") };
    let bytes = |name: &str| number_after(&text, name).map(|kib| kib << 10);
    match ["Anon:", "Shmem:", "File:"].map(|kind| bytes(&format!("{prefix}{kind}"))) {
        [Some(anonymous), Some(shared), Some(files)] => (anonymous + shared, files),
        // gVisor reports only the total.
        _ => (bytes("VmRSS:").unwrap_or(0), 0),
    }
}

fn traffic(devices: &str) -> (u64, u64) {
    let rows = devices.lines().filter_map(|line| line.split_once(':'));
    rows.filter(|(name, _)| name.trim() != "lo").fold((0, 0), |(received, sent), (_, row)| {
        let column = |at| row.split_whitespace().nth(at).and_then(|n| n.parse().ok()).unwrap_or(0);
        (received + column(0), sent + column(8))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_can_hold_anything() {
        assert_eq!(cpu_ticks("7 (a) 1 (b) S 1 7 7 0 -1 4194560 90 0 0 0 1 20 300 4000 20 0"), 4321);
    }

    #[test]
    fn loopback_is_not_traffic() {
        let devices = "Inter-| Receive\n  lo: 9 1 0 0 0 0 0 0 9 1\neth0:12 1 0 0 0 0 0 0 34 1\n";
        assert_eq!(traffic(devices), (12, 34));
    }
}
