//! Snapshots and forks. E2B treats a snapshot as a template.

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
    response::Response,
};
use sandgate_model::{Keeps, SandboxId, Seconds, Template, TemplateName};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    create::nonzero_timeout,
    errors::Failure,
    listing::{limit, page},
    view::Connection,
};
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::Result,
    extract::{Json, Path, Query, header_tags, idempotency_key},
};

const DEFAULT_FORK_TIMEOUT: Seconds = Seconds::new(15);

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::NewSnapshot, example = json!({"name": "prepared"}))]
pub(super) struct NewSnapshot {
    /// `NAME` or `NAME:TAG`. It replaces an earlier snapshot of that name.
    #[schema(value_type = Option<String>)]
    name: Option<TemplateName>,
    /// If true, the call fails on a backend that would not save the processes.
    memory: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = e2b::Snapshot)]
pub(super) struct Snapshot {
    /// Works as a `templateID`.
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    names: Vec<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Listing {
    /// Lists only the snapshots of this sandbox.
    #[serde(rename = "sandboxID")]
    #[param(value_type = Option<String>)]
    sandbox_id: Option<SandboxId>,
    #[param(value_type = Option<String>)]
    name: Option<TemplateName>,
    #[param(minimum = 1, maximum = 100)]
    limit: Option<u32>,
    /// From the last page's `X-Next-Token` header.
    #[serde(rename = "nextToken")]
    next_token: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::Fork, example = json!({"count": 2, "timeout": 60}))]
pub(super) struct Fork {
    count: Option<u32>,
    /// Each copy's timeout, in seconds. 15 by default.
    timeout: Option<Seconds>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = e2b::Forked)]
pub(super) struct Forked {
    sandbox: Connection,
}

/// Take a snapshot
///
/// The sandbox keeps running. `GET /v1/backends` says whether a snapshot includes processes or only files.
#[utoipa::path(
    post, path = "/sandboxes/{id}/snapshots", tag = "E2B", operation_id = "e2b_snapshot", params(SandboxPath),
    request_body = NewSnapshot, responses((status = CREATED, description = "The new snapshot", body = Snapshot), Failure),
)]
pub(super) async fn take(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    Json(NewSnapshot { name, memory }): Json<NewSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    let least = if memory == Some(true) { Keeps::Processes } else { Keeps::Workspace };
    let saved = app.control.templates.save(&caller, &id, name, least).await?;
    Ok((StatusCode::CREATED, Json(saved.into())))
}

/// List snapshots
///
/// Lists the snapshots that this key took through the E2B API, newest first.
#[utoipa::path(
    get, path = "/snapshots", tag = "E2B", operation_id = "e2b_list_snapshots", params(Listing),
    responses((status = OK, description = "One page", body = Vec<Snapshot>), Failure),
)]
pub(super) async fn list(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Query(listing): Query<Listing>,
) -> Result<Response> {
    let token =
        |saved: &Template| format!("{:015}_{}", saved.created_at.as_millisecond(), saved.id);
    let mut found = match &listing.name {
        Some(name) => app.control.templates.named(&caller, name).await?,
        None => app.control.templates.saved(&caller).await?,
    };
    found.retain(|saved| {
        saved.saved_from.is_some()
            && (listing.sandbox_id.is_none() || listing.sandbox_id == saved.saved_from)
            && listing.next_token.as_ref().is_none_or(|last| token(saved) < *last)
    });
    Ok(page(found, limit(listing.limit)?, token, Snapshot::from))
}

/// Fork a sandbox
///
/// Starts `count` copies. If one fails, all are stopped. Each copy has the original's metadata and
/// its own tokens.
#[utoipa::path(
    post, path = "/sandboxes/{id}/fork", tag = "E2B", operation_id = "e2b_fork", params(SandboxPath),
    request_body = Fork, responses((status = CREATED, description = "The running sandboxes", body = Vec<Forked>), Failure),
)]
pub(super) async fn fork(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
    headers: HeaderMap,
    Json(Fork { count, timeout }): Json<Fork>,
) -> Result<(StatusCode, Json<Vec<Forked>>)> {
    let timeout = nonzero_timeout(timeout.unwrap_or(DEFAULT_FORK_TIMEOUT))?;
    // E2B forks only a sandbox that runs.
    app.control.records.running(&caller, &id).await?;
    let fork = sandgate_control::Fork {
        count: count.unwrap_or(1),
        tags: header_tags(&headers),
        run_for: Some(timeout),
        idempotency_key: idempotency_key(&headers),
    };
    let copies = app.control.forks.fork(&caller, &id, fork).await?;
    let view = |copy| Forked { sandbox: Connection::new(&app, copy, &headers) };
    Ok((StatusCode::CREATED, Json(copies.iter().map(view).collect())))
}

impl From<Template> for Snapshot {
    fn from(saved: Template) -> Self {
        let names = Vec::from_iter(saved.tags.iter().map(|tag| format!("{}:{tag}", saved.name)));
        Self { snapshot_id: names.first().cloned().unwrap_or(saved.name), names }
    }
}
