//! A sandbox's resource usage, as seen from inside.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::call;

/// Measures resource usage. The call takes a fifth of a second, over which it samples the CPU. The
/// reply leaves out the CPU and memory limits, which the gateway knows.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct GetStatistics;
call!(GetStatistics, "/statistics" => Statistics);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Statistics {
    /// The current CPU usage, where 1.0 is one CPU fully used.
    pub cpus_busy: f64,
    /// The CPU time used since the sandbox started.
    pub cpu_time: Duration,
    pub processes: u64,
    /// The bytes that processes hold and the kernel cannot reclaim.
    pub memory_used: u64,
    /// The bytes of files that processes have mapped.
    pub memory_cached: u64,
    /// The size of the sandbox's own files if its backend measures them. Otherwise, the usage of
    /// the file system that holds `/`.
    pub disk_used: u64,
    pub disk_total: u64,
    /// The bytes received on all interfaces except loopback.
    pub network_received: u64,
    pub network_sent: u64,
}
