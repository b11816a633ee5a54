//! What a sandbox uses, as seen from inside.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::call;

/// Takes a fifth of a second, over which it measures the CPU. The limits are the gateway's to know.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Measure;
call!(Measure, "/statistics" => Statistics);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Statistics {
    /// 1.0 is one CPU fully used.
    pub cpus_busy: f64,
    /// Since the sandbox started.
    pub cpu_time: Duration,
    pub processes: u64,
    /// What processes hold that the kernel can't drop.
    pub memory_used: u64,
    /// Files that processes have mapped.
    pub memory_cached: u64,
    /// The sandbox's own files where its backend counts them, and else the file system that holds `/`.
    pub disk_used: u64,
    pub disk_total: u64,
    /// Bytes on all interfaces but loopback.
    pub network_received: u64,
    pub network_sent: u64,
}
