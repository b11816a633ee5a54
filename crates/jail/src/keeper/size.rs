//! Reports a sandbox's memory size and CPU count, in the formats that the kernel uses for the
//! machine's.
//!
//! Programs choose their number of workers and the size of their heaps from these values.

use std::{
    fmt::Write,
    fs, io,
    path::PathBuf,
    time::{Duration, Instant},
};

use rustix::{system::sysinfo, thread::sched_getaffinity};
use sandgate_jail::{MemoryUse, Plan, Processes};

use super::affinity::VisibleCpus;

/// Every start of bash asks for the memory usage, so the answer is cached for this long.
const MEMORY_USE_TTL: Duration = Duration::from_millis(20);

/// A kernel file of which the sandbox gets its own version.
///
/// `/sys/devices/system/cpu/possible` is deliberately left alone. Allocators size tables from it,
/// and index those tables by the real number of the core that they run on.
#[derive(Clone, Copy)]
pub(crate) enum SizeFile {
    Memory,
    CpuInfo,
    Stat,
    CpuList,
}

impl SizeFile {
    pub(crate) const ALL: [Self; 4] = [Self::Memory, Self::CpuInfo, Self::Stat, Self::CpuList];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Memory => "meminfo",
            Self::CpuInfo => "cpuinfo",
            Self::Stat => "stat",
            Self::CpuList => "cpus",
        }
    }

    /// Returns the paths over which this file is mounted.
    pub(crate) fn paths(self) -> &'static [&'static str] {
        match self {
            Self::Memory => &["/proc/meminfo"],
            Self::CpuInfo => &["/proc/cpuinfo"],
            Self::Stat => &["/proc/stat"],
            Self::CpuList => &["/sys/devices/system/cpu/online", "/sys/devices/system/cpu/present"],
        }
    }
}

pub(crate) struct Size {
    pub(super) cpus: VisibleCpus,
    pub(super) memory_bytes: u64,
    has_every_cpu: bool,
    memory_cgroup: Option<PathBuf>,
    processes: Option<Processes>,
    memory_use: Option<(MemoryUse, Instant)>,
    /// This is cached, because reading the real `/proc/cpuinfo` is slow on a machine with many
    /// cores.
    cpu_info: Option<String>,
}

impl Size {
    pub(crate) fn of(plan: &Plan) -> io::Result<Self> {
        let cpus = VisibleCpus::new(&sched_getaffinity(None)?, plan.cpus as usize);
        let online = fs::read_to_string(SizeFile::CpuList.paths()[0]).unwrap_or_default();
        let machine = sysinfo();
        Ok(Self {
            has_every_cpu: online == cpu_list(cpus.count),
            cpus,
            memory_bytes: plan.memory_bytes.min(machine.totalram * u64::from(machine.mem_unit)),
            memory_cgroup: plan.cgroup.as_ref().map(|cgroup| cgroup.memory_folder().into()),
            processes: None,
            memory_use: None,
            cpu_info: None,
        })
    }

    /// If the sandbox has all of the machine's CPUs, the kernel's own answers about CPUs are
    /// correct.
    pub(crate) fn has_every_cpu(&self) -> bool {
        self.has_every_cpu
    }

    /// Returns the files whose content differs from the machine's.
    pub(crate) fn files(&self) -> &'static [SizeFile] {
        if self.has_every_cpu { &[SizeFile::Memory] } else { &SizeFile::ALL }
    }

    pub(crate) fn text_of(&mut self, file: SizeFile) -> String {
        let machine_text = || fs::read_to_string(file.paths()[0]).unwrap_or_default();
        let cpus = self.cpus.count;
        match file {
            SizeFile::Memory => memory_info(&machine_text(), self.memory_bytes, self.memory_use()),
            SizeFile::CpuInfo => {
                self.cpu_info.get_or_insert_with(|| cpu_info(&machine_text(), cpus)).clone()
            }
            SizeFile::Stat => stat(&machine_text(), cpus),
            SizeFile::CpuList => cpu_list(cpus),
        }
    }

    /// Sets the processes whose memory is added up if the sandbox has no cgroup.
    pub(super) fn count_memory_of(&mut self, processes: Processes) {
        self.processes = Some(processes);
    }

    /// The used and cached bytes add up to no more than the sandbox's memory.
    pub(super) fn memory_use(&mut self) -> MemoryUse {
        if let Some((known, _)) = self.memory_use.filter(|(_, at)| at.elapsed() < MEMORY_USE_TTL) {
            return known;
        }
        let measured = self.memory_cgroup.as_deref().and_then(MemoryUse::of_cgroup);
        let MemoryUse { used, cached } = measured.unwrap_or_else(|| MemoryUse {
            used: self.processes.map_or(0, Processes::memory),
            cached: 0,
        });
        let used = used.min(self.memory_bytes);
        let cached = cached.min(self.memory_bytes - used);
        self.memory_use.insert((MemoryUse { used, cached }, Instant::now())).0
    }
}

fn cpu_list(count: usize) -> String {
    if count == 1 { "0\n".into() } else { format!("0-{}\n", count - 1) }
}

/// Keeps every line of the machine's file, since programs expect them all, and changes only the
/// values.
fn memory_info(machine_text: &str, total: u64, MemoryUse { used, cached }: MemoryUse) -> String {
    let own_line = |line: &str| {
        let name = line.split_inclusive(':').next().unwrap_or_default();
        let bytes = match name {
            "MemTotal:" | "CommitLimit:" => total,
            "MemFree:" => total - used - cached,
            "MemAvailable:" => total - used,
            "Cached:" | "Inactive:" | "Inactive(file):" => cached,
            "AnonPages:" | "Active:" | "Active(anon):" | "Committed_AS:" => used,
            "Hugepagesize:" | "VmallocTotal:" => return format!("{line}\n"),
            _ if line.ends_with(" kB") => 0,
            _ => return format!("{line}\n"),
        };
        format!("{name:<15} {:>8} kB\n", bytes >> 10)
    };
    machine_text.lines().map(own_line).collect()
}

/// Describes one processor with `count` cores, each a copy of the machine's first core.
fn cpu_info(machine_text: &str, count: usize) -> String {
    let first = machine_text.split("\n\n").next().unwrap_or_default();
    let mut text = String::new();
    for cpu in 0..count {
        for line in first.lines() {
            let name = line.split(':').next().unwrap_or_default();
            let _ = match name.trim_end() {
                "processor" | "core id" | "apicid" | "initial apicid" => {
                    writeln!(text, "{name}: {cpu}")
                }
                "siblings" | "cpu cores" => writeln!(text, "{name}: {count}"),
                _ => writeln!(text, "{line}"),
            };
        }
        text.push('\n');
    }
    text
}

/// Gives each of `count` CPUs the average times of the machine's CPUs.
fn stat(machine_text: &str, count: usize) -> String {
    let (cpu_lines, other_lines): (Vec<_>, Vec<_>) =
        machine_text.lines().partition(|line| line.starts_with("cpu"));
    let real_count = cpu_lines.len().saturating_sub(1).max(1) as u64;
    let totals =
        cpu_lines.first().into_iter().flat_map(|line| line.split_ascii_whitespace().skip(1));
    let averages = Vec::from_iter(totals.map(|ticks| ticks.parse().unwrap_or(0) / real_count));
    let line = |name: String, cpus: usize| {
        averages.iter().fold(name, |line, ticks| format!("{line} {}", ticks * cpus as u64))
    };
    let mut lines = vec![line("cpu ".into(), count)];
    lines.extend((0..count).map(|cpu| line(format!("cpu{cpu}"), 1)));
    lines.extend(other_lines.into_iter().map(String::from));
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_the_sandboxs_and_constants_stay() {
        let machine_text = "MemTotal:       24681184 kB\nMemAvailable:   23675924 kB\n\
            SwapTotal:       8388604 kB\nHugePages_Total:       0\nHugepagesize:       2048 kB\n";
        let own =
            memory_info(machine_text, 512 << 20, MemoryUse { used: 12 << 20, cached: 1 << 20 });
        let expected = "MemTotal:         524288 kB\nMemAvailable:     512000 kB\n\
            SwapTotal:             0 kB\nHugePages_Total:       0\nHugepagesize:       2048 kB\n";
        assert_eq!(own, expected);
    }

    #[test]
    fn cpus_are_counted_the_same_in_each_file() {
        let machine_text = "processor\t: 0\nflags\t\t: sse\ncpu cores\t: 96\n\nprocessor\t: 1\n\n";
        let block = |cpu| format!("processor\t: {cpu}\nflags\t\t: sse\ncpu cores\t: 2\n\n");
        assert_eq!(cpu_info(machine_text, 2), block(0) + &block(1));

        let machine_text = "cpu  30 9\ncpu0 5 3\ncpu1 5 3\ncpu2 20 3\nbtime 7\n";
        assert_eq!(stat(machine_text, 2), "cpu  20 6\ncpu0 10 3\ncpu1 10 3\nbtime 7\n");
    }
}
