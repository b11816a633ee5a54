//! A sandbox's resource usage.

use axum::extract::State;
use jiff::Timestamp;
use sandgate_model::Phase;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{errors::Failure, lifecycle::existing, view::cpu_count};
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::Result,
    extract::{Json, Path, Query},
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Window {
    /// In seconds since 1970, as is `end`.
    start: Option<i64>,
    end: Option<i64>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::Metric)]
pub(super) struct Metric {
    #[schema(value_type = String, format = DateTime)]
    timestamp: Timestamp,
    timestamp_unix: i64,
    cpu_count: u32,
    cpu_used_pct: f64,
    mem_used: u64,
    mem_total: u64,
    mem_cache: u64,
    disk_used: u64,
    disk_total: u64,
}

/// Measure a sandbox
///
/// Returns one sample, taken now. No history is kept, so the list is empty for a paused sandbox or
/// a window in the past.
#[utoipa::path(
    get, path = "/sandboxes/{id}/metrics", tag = "E2B", operation_id = "e2b_metrics", params(SandboxPath, Window),
    responses((status = OK, description = "The sample", body = Vec<Metric>), Failure),
)]
pub(super) async fn metrics(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    Query(Window { start, end }): Query<Window>,
) -> Result<Json<Vec<Metric>>> {
    let (timestamp, sandbox) = (Timestamp::now(), existing(&app, &caller, &id).await?);
    let now = timestamp.as_second();
    // Allow two seconds, because the caller's "now" is rounded down and slightly old.
    let window = start.unwrap_or(now)..=end.unwrap_or(now).saturating_add(2);
    if sandbox.phase == Phase::Paused || !window.contains(&now) {
        return Ok(Json(Vec::new()));
    }
    let used = app.control.sandboxes.handle(&caller, &id).await?.statistics().await?;
    Ok(Json(vec![Metric {
        timestamp,
        timestamp_unix: now,
        cpu_count: cpu_count(&sandbox),
        cpu_used_pct: (100.0 * used.cpus_busy / sandbox.spec.resources.cpus()).min(100.0),
        mem_used: used.memory_used,
        mem_total: sandbox.spec.resources.memory.0,
        mem_cache: used.memory_cached,
        disk_used: used.disk_used,
        disk_total: used.disk_total,
    }]))
}
