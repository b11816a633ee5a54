//! A folder's changes, as a stream or by polling.

use axum::{http::HeaderMap, response::Response};
use futures::{StreamExt, stream};
use sandgate_link::calls::{Change, ChangeKind};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{
    access::{Envd, EnvdHeaders},
    folders::EntryView,
    frame::Frame,
    rpc::{self, Empty, Frames, RpcFailure},
};
use crate::{error::Result, extract::Json};

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
#[schema(as = e2b::Watch, example = json!({"path": "/tmp", "recursive": true}))]
pub(super) struct Watch {
    path: String,
    recursive: bool,
    /// Describes the entry in each event, if it still exists.
    include_entry: bool,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::Watcher, example = json!({"watcherId": "the id that CreateWatcher returned"}))]
pub(super) struct Watcher {
    watcher_id: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = e2b::Events)]
pub(super) struct Events {
    #[schema(inline)]
    events: Vec<Event>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = e2b::WatchEvent)]
struct Event {
    /// Relative to the watched folder.
    name: String,
    /// `EVENT_TYPE_` and one of `CREATE`, `WRITE`, `REMOVE`, `RENAME` or `CHMOD`.
    r#type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<EntryView>,
}

/// Watch a folder
///
/// The body is one Connect frame, with what `CreateWatcher` takes. The reply's frames hold `start`, and
/// then each change as `filesystem`, until the caller hangs up.
#[utoipa::path(
    post, path = "/filesystem.Filesystem/WatchDir", tag = "E2B envd", operation_id = "e2b_watch_dir", security(()),
    params(EnvdHeaders, ("Connect-Timeout-Ms" = Option<u64>, Header, description = "Ends the stream", example = 1000)),
    request_body(content = String, content_type = "application/connect+json", example = json!(rpc::example(&[r#"{"path":"/tmp"}"#]))),
    responses((status = OK, description = "Its changes", body = String, content_type = "application/connect+json"), RpcFailure),
)]
pub(super) async fn stream(envd: Envd, headers: HeaderMap, frames: Frames) -> Result<Response> {
    let (Watch { path, recursive, include_entry }, limit) =
        (frames.only().await?, rpc::time_limit(&headers)?);
    let changes = envd
        .sandbox
        .follow_changes(envd.user_context().await?.resolve(&path), recursive, include_entry)
        .await?;
    let changes =
        changes.map(|change| Ok(Frame::json(&json!({"filesystem": Event::from(change?)}))));
    let start = stream::iter([Ok(Frame::json(&json!({"start": {}})))]);
    Ok(rpc::reply(&headers, limit, r#"{"keepalive":{}}"#, start.chain(changes)))
}

/// Create a watcher
///
/// The watcher records a folder's changes, which `GetWatcherEvents` returns.
#[utoipa::path(
    post, path = "/filesystem.Filesystem/CreateWatcher", tag = "E2B envd", operation_id = "e2b_create_watcher", security(()),
    params(EnvdHeaders), request_body = Watch, responses((status = OK, description = "The new watcher", body = Watcher), RpcFailure),
)]
pub(super) async fn open(
    envd: Envd,
    Json(Watch { path, recursive, include_entry }): Json<Watch>,
) -> Result<Json<Watcher>> {
    let watcher_id = envd
        .sandbox
        .watch(envd.user_context().await?.resolve(&path), recursive, include_entry)
        .await?;
    Ok(Json(Watcher { watcher_id }))
}

/// Get a watcher's events
///
/// Returns the events since the previous call.
#[utoipa::path(
    post, path = "/filesystem.Filesystem/GetWatcherEvents", tag = "E2B envd", operation_id = "e2b_watcher_events", security(()),
    params(EnvdHeaders), request_body = Watcher, responses((status = OK, description = "The events", body = Events), RpcFailure),
)]
pub(super) async fn read(
    envd: Envd,
    Json(Watcher { watcher_id }): Json<Watcher>,
) -> Result<Json<Events>> {
    let changes = envd.sandbox.take_changes(watcher_id).await?;
    Ok(Json(Events { events: changes.into_iter().map(Into::into).collect() }))
}

/// Remove a watcher
///
/// A missing watcher is not an error.
#[utoipa::path(
    post, path = "/filesystem.Filesystem/RemoveWatcher", tag = "E2B envd", operation_id = "e2b_remove_watcher", security(()),
    params(EnvdHeaders), request_body = Watcher, responses((status = OK, description = "Removed", body = Empty), RpcFailure),
)]
pub(super) async fn close(
    envd: Envd,
    Json(Watcher { watcher_id }): Json<Watcher>,
) -> Result<Json<Empty>> {
    envd.sandbox.unwatch(watcher_id).await?;
    Ok(Json(Empty {}))
}

impl From<Change> for Event {
    fn from(change: Change) -> Self {
        let kind = match change.kind {
            ChangeKind::Created => "EVENT_TYPE_CREATE",
            ChangeKind::Written => "EVENT_TYPE_WRITE",
            ChangeKind::Removed => "EVENT_TYPE_REMOVE",
            ChangeKind::MovedAway => "EVENT_TYPE_RENAME",
            ChangeKind::Attributes => "EVENT_TYPE_CHMOD",
        };
        Self { name: change.path, r#type: kind, entry: change.entry.map(Into::into) }
    }
}
