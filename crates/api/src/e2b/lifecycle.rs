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
    create::{DEFAULT_TIMEOUT, above_zero},
    errors::{Failure, unsupported},
    view::{Connection, Detail},
};
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::{ApiError, Result},
    extract::{Json, Path},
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

/// A sandbox that runs or is paused.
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
    Ok(Json(Detail::new(&app, existing(&app, &caller, &id).await?, &headers)))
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
    let sandbox = app.control.records.get(&caller, &id).await?;
    if sandbox.state().has_ended() {
        return Err(not_found(Error::wrong_state(&sandbox)));
    }
    app.control.stops.remove(&caller, &id).await?;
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
        .deadlines
        .set(&caller, &id, TimeLeft::Exactly(timeout.0))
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
    app.control.deadlines.set(&caller, &id, TimeLeft::AtLeast(left)).await.map_err(not_found)?;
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
    if sandbox.phase == Phase::Paused {
        return Err(Error::wrong_state(&sandbox).into());
    }
    // No caller of E2B's expects to lose a file.
    let least = if memory == Some(true) { Keeps::Processes } else { Keeps::Files };
    app.control.pauses.pause(&caller, &id, least).await?;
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
    app.control.deadlines.keep_paused_for(&caller, &id, time).await?;
    Ok(StatusCode::NO_CONTENT)
}
