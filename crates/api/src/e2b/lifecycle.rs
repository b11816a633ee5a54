//! One sandbox's state, timeout and use of resources.

use std::time::Duration;

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
};
use jiff::Timestamp;
use sandgate_control::{Caller, Error, TimeLeft};
use sandgate_model::{Sandbox, SandboxId, Seconds, State as Phase};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    create::{DEFAULT_TIMEOUT, above_zero, pause_keeps},
    errors::{Failure, unsupported},
    view::{Connection, Detail, cpu_count},
};
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::{ApiError, Result},
    extract::{Json, Path, Query},
};

const LEAST_REFRESH: Duration = Duration::from_secs(15);

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::Connect, example = json!({"timeout": 300}))]
pub(super) struct Connect {
    /// It runs for at least this many more seconds. 300 by default.
    timeout: Option<Seconds>,
    #[schema(ignore)]
    memory: Option<bool>,
    #[schema(ignore)]
    cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    #[schema(ignore)]
    memory_mb: Option<u64>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::Timeout, example = json!({"timeout": 600}))]
pub(super) struct Timeout {
    timeout: Seconds,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::Refresh, example = json!({"duration": 60}))]
pub(super) struct Refresh {
    duration: Option<Seconds>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::Pause, example = json!({}))]
pub(super) struct Pause {
    /// True refuses a backend that would not keep the processes.
    memory: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::Retention, example = json!({"pausedRetentionSeconds": 3600}))]
pub(super) struct Retention {
    paused_retention_seconds: Option<u64>,
}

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

/// A sandbox that runs or is paused.
async fn existing(app: &App, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
    let sandbox = app.control.settled(caller, id, None).await?;
    if sandbox.state.has_ended() {
        Err(not_found(Error::wrong_state(&sandbox)))
    } else {
        Ok(sandbox)
    }
}

fn not_found(error: Error) -> ApiError {
    match error {
        Error::WrongState { .. } => ApiError::new(StatusCode::NOT_FOUND, "not_found", error),
        _ => error.into(),
    }
}

/// Get a sandbox
///
/// One that has ended is not found here. `GET /v1/sandboxes/{id}` still has its cost and the cause of its end.
#[utoipa::path(
    get, path = "/sandboxes/{id}", tag = "E2B", operation_id = "e2b_get", params(SandboxPath),
    responses((status = OK, description = "The sandbox", body = Detail), Failure),
)]
pub(super) async fn get(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    headers: HeaderMap,
) -> Result<Json<Detail>> {
    Ok(Json(Detail::new(&app.control, existing(&app, &caller, &id).await?, &headers)))
}

/// Kill a sandbox
///
/// Stops it, running or paused, and removes its files.
#[utoipa::path(
    delete, path = "/sandboxes/{id}", tag = "E2B", operation_id = "e2b_kill", params(SandboxPath),
    responses((status = NO_CONTENT, description = "It has ended"), Failure),
)]
pub(super) async fn kill(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
) -> Result<StatusCode> {
    let sandbox = app.control.get(&caller, &id).await?;
    if sandbox.state.has_ended() {
        return Err(not_found(Error::wrong_state(&sandbox)));
    }
    app.control.stop(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Connect to a sandbox
///
/// Gives its tokens, resumes it if it is paused, and extends its timeout.
#[utoipa::path(
    post, path = "/v2/sandboxes/{id}/connect", tag = "E2B", operation_id = "e2b_connect", params(SandboxPath),
    request_body = Connect,
    responses(
        (status = OK, description = "It was running", body = Connection),
        (status = CREATED, description = "It was resumed", body = Connection),
        Failure,
    ),
)]
pub(super) async fn connect(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    headers: HeaderMap,
    Json(connect): Json<Connect>,
) -> Result<(StatusCode, Json<Connection>)> {
    if connect.memory == Some(false) || connect.cpu_count.is_some() || connect.memory_mb.is_some() {
        return Err(unsupported("a reboot or a new size on resume"));
    }
    let left = above_zero(connect.timeout.unwrap_or(DEFAULT_TIMEOUT))?;
    let (sandbox, resumed) = app.control.keep_running(&caller, &id, left).await?;
    let status = if resumed { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(Connection::new(&app.control, &sandbox, &headers))))
}

/// Connect to a sandbox, as older SDKs do
///
/// The same as `POST /v2/sandboxes/{id}/connect`.
#[utoipa::path(
    post, path = "/sandboxes/{id}/connect", tag = "E2B", operation_id = "e2b_connect_v1", params(SandboxPath),
    request_body = Connect,
    responses(
        (status = OK, description = "It was running", body = Connection),
        (status = CREATED, description = "It was resumed", body = Connection),
        Failure,
    ),
)]
pub(super) async fn connect_v1(
    app: State<App>,
    caller: Authorized,
    path: Path<SandboxPath>,
    headers: HeaderMap,
    body: Json<Connect>,
) -> Result<(StatusCode, Json<Connection>)> {
    connect(app, caller, path, headers, body).await
}

/// Set the timeout
///
/// Counts from now, and may shorten it. The operator's maximum lifetime still holds. A paused sandbox is not found.
#[utoipa::path(
    post, path = "/sandboxes/{id}/timeout", tag = "E2B", operation_id = "e2b_set_timeout", params(SandboxPath),
    request_body = Timeout, responses((status = NO_CONTENT, description = "It is set"), Failure),
)]
pub(super) async fn set_timeout(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    Json(Timeout { timeout }): Json<Timeout>,
) -> Result<StatusCode> {
    app.control
        .set_deadline(&caller, &id, TimeLeft::Exactly(timeout.0))
        .await
        .map_err(not_found)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Extend the timeout
///
/// Leaves at least `duration` seconds, and at least 15. It never shortens the timeout.
#[utoipa::path(
    post, path = "/sandboxes/{id}/refreshes", tag = "E2B", operation_id = "e2b_refresh", params(SandboxPath),
    request_body = Refresh, responses((status = NO_CONTENT, description = "It is extended"), Failure),
)]
pub(super) async fn refresh(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    Json(Refresh { duration }): Json<Refresh>,
) -> Result<StatusCode> {
    let left = duration.map_or(LEAST_REFRESH, |duration| duration.0.max(LEAST_REFRESH));
    app.control.set_deadline(&caller, &id, TimeLeft::AtLeast(left)).await.map_err(not_found)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Pause a sandbox
///
/// Refused on a backend that would lose files. One that is paused already is a conflict.
#[utoipa::path(
    post, path = "/sandboxes/{id}/pause", tag = "E2B", operation_id = "e2b_pause", params(SandboxPath),
    request_body = Pause, responses((status = NO_CONTENT, description = "It is paused"), Failure),
)]
pub(super) async fn pause(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    Json(Pause { memory }): Json<Pause>,
) -> Result<StatusCode> {
    let sandbox = existing(&app, &caller, &id).await?;
    if sandbox.state == Phase::Paused {
        return Err(Error::wrong_state(&sandbox).into());
    }
    app.control.check_pause_keeps(&sandbox, pause_keeps(memory))?;
    app.control.pause(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Set how long it is kept while paused
///
/// The operator's `retention_s` is the most, and also what null gives.
#[utoipa::path(
    put, path = "/sandboxes/{id}/paused-retention", tag = "E2B", operation_id = "e2b_set_retention", params(SandboxPath),
    request_body = Retention, responses((status = NO_CONTENT, description = "It is set"), Failure),
)]
pub(super) async fn set_retention(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    Json(retention): Json<Retention>,
) -> Result<StatusCode> {
    let time = retention.paused_retention_seconds.map(Duration::from_secs);
    app.control.keep_paused_for(&caller, &id, time).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Measure a sandbox
///
/// Gives one sample, taken now. No history is kept, so a paused sandbox or a window in the past gives none.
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
    // A caller's "now" is rounded down, and a moment old.
    let window = start.unwrap_or(now)..=end.unwrap_or(now).saturating_add(2);
    if sandbox.state == Phase::Paused || !window.contains(&now) {
        return Ok(Json(Vec::new()));
    }
    let used = app.control.handle(&caller, &id).await?.statistics().await?;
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
