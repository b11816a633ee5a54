//! A sandbox's resource usage.

use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    auth::{RunningSandbox, SandboxPath},
    error::{Problem, Result},
    extract::Json,
};

#[derive(Serialize, ToSchema)]
pub(super) struct Statistics {
    /// CPU use over 200 ms. 1 means one CPU fully used.
    cpus_busy: f64,
    /// CPU time used since the sandbox started.
    cpu_seconds: f64,
    processes: u64,
    /// Process memory that the kernel cannot reclaim.
    memory_used_bytes: u64,
    /// Memory used by files that processes have mapped.
    memory_cached_bytes: u64,
    /// On the local backend, the bytes that this sandbox has written. Elsewhere, the used space of
    /// the root file system.
    disk_used_bytes: u64,
    /// The sandbox's `disk` limit if that is enforced, and otherwise the most that it could use.
    disk_total_bytes: u64,
    /// Excludes loopback traffic.
    network_received_bytes: u64,
    network_sent_bytes: u64,
}

/// Measure a sandbox
///
/// CPU, memory, disk and network, as seen from inside. This does not keep an idle sandbox alive.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/statistics", tag = "Sandboxes", operation_id = "measure_sandbox", params(SandboxPath),
    responses((status = OK, description = "The current resource usage", body = Statistics), Problem),
)]
pub(super) async fn get(RunningSandbox(sandbox): RunningSandbox) -> Result<Json<Statistics>> {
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
