//! Snapshots and forks.

use std::collections::BTreeMap;

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
};
use jiff::Timestamp;
use sandgate_model::{Keeps, SandboxId, Snapshot, SnapshotId, Tags};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{start::Idempotency, view::Sandboxes};
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::{Problem, Result},
    extract::{Json, Nothing, Path, header_tags, idempotency_key},
};

#[derive(Serialize, ToSchema)]
#[schema(as = Snapshot)]
pub(super) struct SnapshotView {
    id: SnapshotId,
    /// Null for an image that was built from a Dockerfile.
    sandbox: Option<SandboxId>,
    /// Where it was made.
    backend: String,
    image: String,
    keeps: Keeps,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Snapshots {
    snapshots: Vec<SnapshotView>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct SnapshotPath {
    /// The snapshot's id.
    #[param(value_type = String)]
    snapshot: SnapshotId,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"count": 2}))]
pub(super) struct Fork {
    #[schema(minimum = 1, maximum = 256, default = 1)]
    count: Option<u32>,
    /// Labels that add to or override the original's.
    labels: Option<BTreeMap<String, String>>,
}

/// Take a snapshot
///
/// Saves a running or paused sandbox and leaves it as it was. Start from it with `snapshot` in
/// `POST /v1/sandboxes`. It is kept until it is deleted.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/snapshots", tag = "Snapshots", operation_id = "take_snapshot", params(SandboxPath),
    responses((status = CREATED, description = "The snapshot", body = SnapshotView), Problem),
)]
pub(super) async fn take(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    _: Json<Nothing>,
) -> Result<(StatusCode, Json<SnapshotView>)> {
    let snapshot = app.control.snapshots.take(&caller, &id, Keeps::Workspace).await?;
    Ok((StatusCode::CREATED, Json(snapshot.into())))
}

/// Fork a sandbox
///
/// Starts `count` copies (at most 256) from a snapshot of the sandbox, and responds once all are
/// running. If one fails, all are stopped.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/fork", tag = "Snapshots", params(SandboxPath, Idempotency), request_body = Fork,
    responses((status = CREATED, description = "The copies", body = Sandboxes), Problem),
)]
pub(super) async fn fork(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    headers: HeaderMap,
    Json(fork): Json<Fork>,
) -> Result<(StatusCode, Json<Sandboxes>)> {
    let fork = sandgate_control::Fork {
        count: fork.count.unwrap_or(1),
        tags: Tags { labels: fork.labels.unwrap_or_default(), ..header_tags(&headers) },
        run_for: None,
        idempotency_key: idempotency_key(&headers),
    };
    let copies = app.control.forks.fork(&caller, &id, fork).await?;
    Ok((StatusCode::CREATED, Json(copies.into())))
}

/// List snapshots
///
/// Newest first.
#[utoipa::path(
    get, path = "/v1/snapshots", tag = "Snapshots", operation_id = "list_snapshots",
    responses((status = OK, description = "All that the key may see", body = Snapshots), Problem),
)]
pub(super) async fn list(
    State(app): State<App>,
    Authorized(caller): Authorized,
) -> Result<Json<Snapshots>> {
    let snapshots = app.control.snapshots.list(&caller).await?;
    Ok(Json(Snapshots { snapshots: snapshots.into_iter().map(Into::into).collect() }))
}

/// Get a snapshot
///
/// Shows the snapshot's backend and what the snapshot contains.
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}", tag = "Snapshots", operation_id = "get_snapshot", params(SnapshotPath),
    responses((status = OK, description = "The snapshot", body = SnapshotView), Problem),
)]
pub(super) async fn get(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SnapshotPath { snapshot }): Path<SnapshotPath>,
) -> Result<Json<SnapshotView>> {
    Ok(Json(app.control.snapshots.get(&caller, &snapshot).await?.into()))
}

/// Delete a snapshot
///
/// Sandboxes that were started from the snapshot are not affected. A snapshot that a template or a
/// built image is made of is refused, with that template's name.
#[utoipa::path(
    delete, path = "/v1/snapshots/{snapshot}", tag = "Snapshots", operation_id = "delete_snapshot", params(SnapshotPath),
    responses((status = NO_CONTENT, description = "Removed"), Problem),
)]
pub(super) async fn delete(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SnapshotPath { snapshot }): Path<SnapshotPath>,
) -> Result<StatusCode> {
    app.control.snapshots.delete(&caller, &snapshot).await?;
    Ok(StatusCode::NO_CONTENT)
}

impl From<Snapshot> for SnapshotView {
    fn from(snapshot: Snapshot) -> Self {
        let Snapshot { id, sandbox, backend, image, keeps, created_at, .. } = snapshot;
        Self { id, sandbox, backend, image, keeps, created_at }
    }
}
