//! What a sandbox uses.

use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    auth::{SandboxPath, Target},
    error::{Problem, Result},
    extract::Json,
};

#[derive(Serialize, ToSchema)]
pub(super) struct Statistics {
    /// Over a fifth of a second. 1 is one CPU fully used.
    cpus_busy: f64,
    /// Since the sandbox started.
    cpu_seconds: f64,
    processes: u64,
    /// What processes hold that the kernel can't drop.
    memory_used_bytes: u64,
    /// Files that processes have mapped.
    memory_cached_bytes: u64,
    /// On the local backend, what this sandbox has written. Elsewhere, of the file system that holds `/`.
    disk_used_bytes: u64,
    /// Its `disk` where that applies, and else the most that it could use.
    disk_total_bytes: u64,
    /// Without loopback.
    network_received_bytes: u64,
    network_sent_bytes: u64,
}

/// Measure a sandbox
///
/// CPU, memory, disk and network, as seen from inside. This does not keep an idle sandbox alive.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/statistics", tag = "Sandboxes", operation_id = "measure_sandbox", params(SandboxPath),
    responses((status = OK, description = "What it uses now", body = Statistics), Problem),
)]
pub(super) async fn get(Target(sandbox): Target) -> Result<Json<Statistics>> {
    let measured = sandbox.statistics().await?;
    Ok(Json(Statistics {
        cpus_busy: measured.cpus_busy,
        cpu_seconds: measured.cpu_time.as_secs_f64(),
        processes: measured.processes,
        memory_used_bytes: measured.memory_used,
        memory_cached_bytes: measured.memory_cached,
        disk_used_bytes: measured.disk_used,
        disk_total_bytes: measured.disk_total,
        network_received_bytes: measured.network_received,
        network_sent_bytes: measured.network_sent,
    }))
}
