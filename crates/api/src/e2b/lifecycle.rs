//! One sandbox's state and timeout.

use std::time::Duration;

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
};
use sandgate_control::{Caller, Error};
use sandgate_model::{Keeps, Phase, Sandbox, SandboxId, Seconds, lifecycle::TimeLeft};
use serde::Deserialize;
use utoipa::ToSchema;

use super::{
    create::{DEFAULT_TIMEOUT, nonzero_timeout},
    errors::{Failure, unsupported},
    view::{Connection, Detail},
};
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::{ApiError, Result},
    extract::{Json, Path},
};

const MIN_REFRESH: Duration = Duration::from_secs(15);

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::Connect, example = json!({"timeout": 300}))]
pub(super) struct Connect {
    /// The sandbox runs for at least this many more seconds. 300 by default.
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
    /// If true, the pause fails on a backend that would not keep the processes.
    memory: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::Retention, example = json!({"pausedRetentionSeconds": 3600}))]
pub(super) struct Retention {
    paused_retention_seconds: Option<u64>,
}

/// Returns the sandbox if it is running or paused, and `not_found` if it has ended.
pub(super) async fn existing(app: &App, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
    let sandbox = app.control.records.settled(caller, id, None).await?;
    if sandbox.state().has_ended() {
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
/// A sandbox that has ended is not found here. `GET /v1/sandboxes/{id}` still shows its cost and
/// why it ended.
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
    Ok(Json(Detail::new(&app, existing(&app, &caller, &id).await?, &headers)))
}

/// Kill a sandbox
///
/// Stops a running or paused sandbox and removes its files.
#[utoipa::path(
    delete, path = "/sandboxes/{id}", tag = "E2B", operation_id = "e2b_kill", params(SandboxPath),
    responses((status = NO_CONTENT, description = "The sandbox has ended"), Failure),
)]
pub(super) async fn kill(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
) -> Result<StatusCode> {
    let sandbox = app.control.records.get(&caller, &id).await?;
    if sandbox.state().has_ended() {
        return Err(not_found(Error::wrong_state(&sandbox)));
    }
    app.control.stops.remove(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Connect to a sandbox
///
/// Returns the sandbox's tokens, resumes it if it is paused, and extends its timeout.
#[utoipa::path(
    post, path = "/v2/sandboxes/{id}/connect", tag = "E2B", operation_id = "e2b_connect", params(SandboxPath),
    request_body = Connect,
    responses(
        (status = OK, description = "The sandbox was already running", body = Connection),
        (status = CREATED, description = "The sandbox was resumed", body = Connection),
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
    let left = nonzero_timeout(connect.timeout.unwrap_or(DEFAULT_TIMEOUT))?;
    let (sandbox, resumed) = app.control.deadlines.keep_running(&caller, &id, left).await?;
    let status = if resumed { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(Connection::new(&app, &sandbox, &headers))))
}

/// Connect to a sandbox, as older SDKs do
///
/// The same as `POST /v2/sandboxes/{id}/connect`.
#[utoipa::path(
    post, path = "/sandboxes/{id}/connect", tag = "E2B", operation_id = "e2b_connect_v1", params(SandboxPath),
    request_body = Connect,
    responses(
        (status = OK, description = "The sandbox was already running", body = Connection),
        (status = CREATED, description = "The sandbox was resumed", body = Connection),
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
/// The new timeout counts from now, and may be shorter than the old one. The maximum lifetime still
/// applies. A paused sandbox is not found.
#[utoipa::path(
    post, path = "/sandboxes/{id}/timeout", tag = "E2B", operation_id = "e2b_set_timeout", params(SandboxPath),
    request_body = Timeout, responses((status = NO_CONTENT, description = "The new value applies"), Failure),
)]
pub(super) async fn set_timeout(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    Json(Timeout { timeout }): Json<Timeout>,
) -> Result<StatusCode> {
    app.control
        .deadlines
        .set(&caller, &id, TimeLeft::Exactly(timeout.0))
        .await
        .map_err(not_found)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Extend the timeout
///
/// Makes the sandbox run for at least `duration` more seconds (minimum 15). Never shortens the timeout.
#[utoipa::path(
    post, path = "/sandboxes/{id}/refreshes", tag = "E2B", operation_id = "e2b_refresh", params(SandboxPath),
    request_body = Refresh, responses((status = NO_CONTENT, description = "The timeout was extended"), Failure),
)]
pub(super) async fn refresh(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    Json(Refresh { duration }): Json<Refresh>,
) -> Result<StatusCode> {
    let left = duration.map_or(MIN_REFRESH, |duration| duration.0.max(MIN_REFRESH));
    app.control.deadlines.set(&caller, &id, TimeLeft::AtLeast(left)).await.map_err(not_found)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Pause a sandbox
///
/// Fails on a backend that would lose files, and with 409 if the sandbox is already paused.
#[utoipa::path(
    post, path = "/sandboxes/{id}/pause", tag = "E2B", operation_id = "e2b_pause", params(SandboxPath),
    request_body = Pause, responses((status = NO_CONTENT, description = "The sandbox is paused"), Failure),
)]
pub(super) async fn pause(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    Json(Pause { memory }): Json<Pause>,
) -> Result<StatusCode> {
    let sandbox = existing(&app, &caller, &id).await?;
    if sandbox.phase == Phase::Paused {
        return Err(Error::wrong_state(&sandbox).into());
    }
    // E2B's callers expect a pause to keep every file.
    let least = if memory == Some(true) { Keeps::Processes } else { Keeps::Files };
    app.control.pauses.pause(&caller, &id, least).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Set how long a paused sandbox is kept
///
/// The gateway's `retention_s` setting is the maximum, and applies if the value is null.
#[utoipa::path(
    put, path = "/sandboxes/{id}/paused-retention", tag = "E2B", operation_id = "e2b_set_retention", params(SandboxPath),
    request_body = Retention, responses((status = NO_CONTENT, description = "The new value applies"), Failure),
)]
pub(super) async fn set_retention(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    Json(retention): Json<Retention>,
) -> Result<StatusCode> {
    let time = retention.paused_retention_seconds.map(Duration::from_secs);
    app.control.deadlines.keep_paused_for(&caller, &id, time).await?;
    Ok(StatusCode::NO_CONTENT)
}
