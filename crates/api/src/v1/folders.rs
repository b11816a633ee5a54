//! Folders, their entries and their changes.

use std::num::NonZeroU32;

use axum::{
    body::Body,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use sandgate_link::calls::{self, EntryKind, UnpackFolder};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::{IntoParams, ToSchema};

use super::{
    events::{self, ServerEvent, event},
    processes::timestamp,
};
use crate::{
    auth::{RunningSandbox, SandboxPath},
    error::{Problem, Result},
    extract::{Content, Json, Query},
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct PathQuery {
    /// An absolute path, or one relative to the sandbox's working directory.
    #[param(example = "/tmp")]
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct TreeQuery {
    #[param(example = "/tmp/work")]
    path: String,
    /// Includes all that is inside the folder, at any depth.
    recursive: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListQuery {
    #[param(example = "/tmp")]
    path: String,
    /// 1, the default, gives only the folder's own entries.
    #[param(value_type = Option<u32>, minimum = 1)]
    depth: Option<NonZeroU32>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct NewFolder {
    #[param(example = "/tmp/work")]
    path: String,
    /// The owner of new files and folders. The sandbox's user by default.
    user: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"from": "/tmp/hello.txt", "to": "/tmp/work/hello.txt"}))]
pub(super) struct Move {
    from: String,
    /// The full destination path, including the new name.
    to: String,
    /// The owner of any parent folders that are created.
    user: Option<String>,
}

/// A file or folder. For a symbolic link, describes the target if it exists.
#[derive(Serialize, ToSchema)]
pub(super) struct Entry {
    path: String,
    /// `file`, `folder` or `other`.
    #[schema(value_type = String)]
    kind: EntryKind,
    size: u64,
    /// In octal, such as `0644`.
    mode: String,
    owner: String,
    group: String,
    #[schema(value_type = String, format = DateTime)]
    modified_at: Timestamp,
    /// Null unless it is a symbolic link.
    link_target: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Entries {
    entries: Vec<Entry>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Unpacked {
    entries: u64,
    bytes: u64,
}

/// Describe a file
///
/// Also works for a folder or any other kind of path.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/files/stat", tag = "Files", params(SandboxPath, PathQuery),
    responses((status = OK, description = "What is there", body = Entry), Problem),
)]
pub(super) async fn stat(
    RunningSandbox(sandbox): RunningSandbox,
    Query(PathQuery { path }): Query<PathQuery>,
) -> Result<Json<Entry>> {
    Ok(Json(sandbox.stat(path).await?.into()))
}

/// Move a file or folder
///
/// Creates the destination's missing parent folders. Replaces a file or an empty folder at the destination.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/files/move", tag = "Files", operation_id = "move", params(SandboxPath), request_body = Move,
    responses((status = OK, description = "The moved entry", body = Entry), Problem),
)]
pub(super) async fn rename(
    RunningSandbox(sandbox): RunningSandbox,
    Json(Move { from, to, user }): Json<Move>,
) -> Result<Json<Entry>> {
    Ok(Json(sandbox.rename(from, to, user).await?.into()))
}

/// Remove a file or folder
///
/// A folder with content needs `recursive`. A link is removed, never followed. A missing path is no error.
#[utoipa::path(
    delete, path = "/v1/sandboxes/{id}/files", tag = "Files", params(SandboxPath, TreeQuery),
    responses((status = NO_CONTENT, description = "Removed"), Problem),
)]
pub(super) async fn remove(
    RunningSandbox(sandbox): RunningSandbox,
    Query(TreeQuery { path, recursive }): Query<TreeQuery>,
) -> Result<StatusCode> {
    sandbox.remove(path, recursive.unwrap_or_default()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List a folder
///
/// Entries are sorted by name, with each folder before its contents. Symbolic links inside the
/// folder are not followed.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/folders", tag = "Files", operation_id = "list_folder", params(SandboxPath, ListQuery),
    responses((status = OK, description = "Up to 100,000 entries; more are refused", body = Entries), Problem),
)]
pub(super) async fn list(
    RunningSandbox(sandbox): RunningSandbox,
    Query(ListQuery { path, depth }): Query<ListQuery>,
) -> Result<Json<Entries>> {
    let entries = sandbox.list_folder(path, depth.map_or(1, NonZeroU32::get)).await?;
    Ok(Json(Entries { entries: entries.into_iter().map(Into::into).collect() }))
}

/// Make a folder
///
/// Also creates missing parent folders.
#[utoipa::path(
    put, path = "/v1/sandboxes/{id}/folders", tag = "Files", operation_id = "make_folder", params(SandboxPath, NewFolder),
    responses(
        (status = CREATED, description = "The new folder", body = Entry),
        (status = OK, description = "The folder already existed", body = Entry),
        Problem,
    ),
)]
pub(super) async fn make(
    RunningSandbox(sandbox): RunningSandbox,
    Query(NewFolder { path, user }): Query<NewFolder>,
) -> Result<(StatusCode, Json<Entry>)> {
    let made = sandbox.make_folder(path, user).await?;
    Ok((if made.existed { StatusCode::OK } else { StatusCode::CREATED }, Json(made.entry.into())))
}

/// Download a folder
///
/// Streams its content as a tar archive, with modes, times and symbolic links.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/archive", tag = "Files", operation_id = "download_folder", params(SandboxPath, PathQuery),
    responses((status = OK, description = "The archive", body = String, content_type = "application/x-tar"), Problem),
)]
pub(super) async fn pack(
    RunningSandbox(sandbox): RunningSandbox,
    Query(PathQuery { path }): Query<PathQuery>,
) -> Result<Response> {
    let headers =
        [(header::CONTENT_TYPE, "application/x-tar"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(sandbox.pack_folder(path).await?)).into_response())
}

/// Upload a folder
///
/// Unpacks an uncompressed tar archive into the folder, overwriting existing files. Nothing changes
/// if the archive is damaged, is truncated or has paths outside the folder.
#[utoipa::path(
    put, path = "/v1/sandboxes/{id}/archive", tag = "Files", operation_id = "upload_folder", params(SandboxPath, NewFolder),
    request_body(content = inline(Tar), content_type = "application/x-tar"),
    responses((status = OK, description = "The archive was unpacked", body = Unpacked), Problem),
)]
pub(super) async fn unpack(
    RunningSandbox(sandbox): RunningSandbox,
    Query(NewFolder { path, user }): Query<NewFolder>,
    Content(archive): Content,
) -> Result<Json<Unpacked>> {
    let unpacked = sandbox.unpack_folder(UnpackFolder { path, user }, archive).await?;
    Ok(Json(Unpacked { entries: unpacked.entries, bytes: unpacked.bytes }))
}

/// Makes Swagger UI ask for a file.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "only for the OpenAPI document")]
pub(super) struct Tar(Vec<u8>);

/// Watch a folder
///
/// Server-sent events: `ready` once changes are being recorded, then `change` with `{path, kind}` for each.
/// `kind` is `created`, `written`, `removed`, `moved_away` or `attributes`. If changes would be missed, the
/// stream ends with `error`.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/changes", tag = "Files", operation_id = "watch_folder", params(SandboxPath, TreeQuery),
    responses((status = OK, description = "The events", body = ServerEvent, content_type = "text/event-stream"), Problem),
)]
pub(super) async fn watch(
    RunningSandbox(sandbox): RunningSandbox,
    Query(TreeQuery { path, recursive }): Query<TreeQuery>,
) -> Result<Response> {
    let changes = sandbox.follow_changes(path, recursive.unwrap_or_default(), false).await?;
    let changes =
        changes.map_ok(|change| event("change", json!({"path": change.path, "kind": change.kind})));
    Ok(events::respond(stream::iter([Ok(event("ready", json!({})))]).chain(changes)))
}

impl From<calls::Entry> for Entry {
    fn from(entry: calls::Entry) -> Self {
        let calls::Entry { path, kind, size, mode, owner, group, modified_at, link_target } = entry;
        let (mode, modified_at) = (format!("{mode:04o}"), timestamp(modified_at));
        Self { path, kind, size, mode, owner, group, modified_at, link_target }
    }
}
