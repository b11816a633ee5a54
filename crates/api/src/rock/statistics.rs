//! A sandbox's resource usage.

use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use super::{envelope::Envelope, lifecycle::SandboxRef};
use crate::{App, auth::Authorized, error::Result, extract::Query};

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Usage)]
pub(super) struct Usage {
    /// CPU use, as a percentage of the sandbox's `cpus`.
    cpu: f64,
    /// Memory use, as a percentage of the sandbox's `memory`.
    mem: f64,
    /// Disk use, as a percentage of the sandbox's `disk` on the local backend, and of the root file
    /// system elsewhere.
    disk: f64,
    /// The same as `disk`, since `/data/logs` is on it too.
    disk_log_percent: f64,
    /// Bytes received and sent.
    net: u64,
}

/// Get a sandbox's statistics
///
/// Measures CPU use over 200 ms. Does not reset the sandbox's idle timer.
#[utoipa::path(
    get, path = "/get_sandbox_statistics", params(SandboxRef),
    responses((status = OK, description = "The current resource usage", body = Envelope<Usage>)),
)]
pub(super) async fn get_statistics(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Query(SandboxRef { sandbox_id }): Query<SandboxRef>,
) -> Result<Envelope<Usage>> {
    let sandbox = app.control.sandboxes.handle(&caller, &sandbox_id).await?;
    let (used, given) = (sandbox.statistics().await?, &sandbox.sandbox().spec.resources);
    let disk = percent(used.disk_used as f64, used.disk_total.max(1) as f64);
    Ok(Envelope::of(Usage {
        cpu: percent(used.cpus_busy, given.cpus()),
        mem: percent(used.memory_used as f64, given.memory.0 as f64),
        disk,
        disk_log_percent: disk,
        net: used.network_received.saturating_add(used.network_sent),
    }))
}

fn percent(part: f64, whole: f64) -> f64 {
    (part / whole * 1000.0).round() / 10.0
}
