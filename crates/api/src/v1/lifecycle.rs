//! One sandbox's state.

use axum::extract::State;
use sandgate_model::Keeps;

use super::view::SandboxView;
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::{Problem, Result},
    extract::{Json, Path},
};

/// Get a sandbox
///
/// Also works after the sandbox has ended. Does not reset its idle timer.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}", tag = "Sandboxes", params(SandboxPath),
    responses((status = OK, description = "The sandbox", body = SandboxView), Problem),
)]
pub(super) async fn get(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
) -> Result<Json<SandboxView>> {
    Ok(Json(app.control.records.get(&caller, &id).await?.into()))
}

/// Stop a sandbox
///
/// Kills its processes and removes its files. Its record and final cost stay. Safe to repeat.
#[utoipa::path(
    delete, path = "/v1/sandboxes/{id}", tag = "Sandboxes", params(SandboxPath),
    responses((status = OK, description = "The sandbox has ended", body = SandboxView), Problem),
)]
pub(super) async fn stop(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
) -> Result<Json<SandboxView>> {
    Ok(Json(app.control.stops.remove(&caller, &id).await?.into()))
}

/// Pause a sandbox
///
/// Paused time is free and counts toward no limit. `GET /v1/backends` says what a pause keeps: the
/// processes on the local backend and E2B, and only the workspace volume on Kubernetes.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/pause", tag = "Sandboxes", params(SandboxPath),
    responses((status = OK, description = "The sandbox is paused", body = SandboxView), Problem),
)]
pub(super) async fn pause(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
) -> Result<Json<SandboxView>> {
    Ok(Json(app.control.pauses.pause(&caller, &id, Keeps::Workspace).await?.into()))
}

/// Resume a sandbox
///
/// Responds once the sandbox is running again. If the resume fails, the sandbox stays paused.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/resume", tag = "Sandboxes", params(SandboxPath),
    responses((status = OK, description = "The sandbox is running", body = SandboxView), Problem),
)]
pub(super) async fn resume(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
) -> Result<Json<SandboxView>> {
    Ok(Json(app.control.pauses.resume(&caller, &id).await?.into()))
}
