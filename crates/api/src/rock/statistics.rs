//! What a sandbox uses.

use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use super::{envelope::Envelope, lifecycle::Named};
use crate::{App, auth::Authorized, error::Result, extract::Query};

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Usage)]
pub(super) struct Usage {
    /// Percent of its `cpus`.
    cpu: f64,
    /// Percent of its `memory`.
    mem: f64,
    /// Percent of its `disk` on the local backend, and elsewhere of the file system that holds `/`.
    disk: f64,
    /// The same as `disk`, since `/data/logs` is on it too.
    disk_log_percent: f64,
    /// Bytes received and sent.
    net: u64,
}

/// Get a sandbox's statistics
///
/// Takes a fifth of a second, over which it measures the CPU. It does not count as use.
#[utoipa::path(
    get, path = "/get_sandbox_statistics", params(Named),
    responses((status = OK, description = "What it uses now", body = Envelope<Usage>)),
)]
pub(super) async fn get_statistics(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Query(Named { sandbox_id }): Query<Named>,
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
