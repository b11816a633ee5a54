//! Folders and their entries.

use jiff::Timestamp;
use sandgate_control::Error;
use sandgate_link::{
    Refusal, RefusalKind,
    calls::{Entry, EntryKind},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    access::{Envd, EnvdHeaders, UserContext},
    rpc::{Empty, RpcFailure},
};
use crate::{
    error::{ApiError, Result},
    extract::Json,
};

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::Path, example = json!({"path": "/tmp/demo"}))]
pub(super) struct PathRequest {
    /// An absolute path, or one relative to the user's home.
    #[serde(default)]
    path: String,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default)]
#[schema(as = e2b::ListDir, example = json!({"path": "/tmp", "depth": 1}))]
pub(super) struct ListDir {
    path: String,
    depth: u32,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default)]
#[schema(as = e2b::Move, example = json!({"source": "/tmp/hello.txt", "destination": "/tmp/demo/hello.txt"}))]
pub(super) struct Move {
    source: String,
    destination: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::Entry)]
pub(super) struct EntryView {
    name: String,
    path: String,
    /// `FILE_TYPE_FILE`, `FILE_TYPE_DIRECTORY`, or `FILE_TYPE_SYMLINK` for a link that leads to neither.
    r#type: &'static str,
    /// A number of bytes.
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    #[schema(value_type = String, format = DateTime)]
    modified_time: Timestamp,
    is_symlink: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = e2b::OneEntry)]
pub(super) struct EntryReply {
    entry: EntryView,
}

#[derive(Serialize, ToSchema)]
#[schema(as = e2b::Entries)]
pub(super) struct EntriesReply {
    entries: Vec<EntryView>,
}

/// Describe a path
///
/// For a symbolic link, describes the link's target.
#[utoipa::path(
    post, path = "/filesystem.Filesystem/Stat", tag = "E2B envd", operation_id = "e2b_stat", security(()),
    params(EnvdHeaders), request_body(content = PathRequest, example = json!({"path": "/tmp"})),
    responses((status = OK, description = "The entry", body = EntryReply), RpcFailure),
)]
pub(super) async fn stat(
    envd: Envd,
    Json(PathRequest { path }): Json<PathRequest>,
) -> Result<Json<EntryReply>> {
    Ok(Json(EntryReply {
        entry: envd.sandbox.stat(envd.user_context().await?.resolve(&path)).await?.into(),
    }))
}

/// List a folder
///
/// Lists entries down to `depth`, sorted by name, with each folder before its contents.
#[utoipa::path(
    post, path = "/filesystem.Filesystem/ListDir", tag = "E2B envd", operation_id = "e2b_list_dir", security(()),
    params(EnvdHeaders), request_body = ListDir, responses((status = OK, description = "Its entries", body = EntriesReply), RpcFailure),
)]
pub(super) async fn list(
    envd: Envd,
    Json(ListDir { path, depth }): Json<ListDir>,
) -> Result<Json<EntriesReply>> {
    let entries =
        envd.sandbox.list_folder(envd.user_context().await?.resolve(&path), depth.max(1)).await?;
    Ok(Json(EntriesReply { entries: entries.into_iter().map(Into::into).collect() }))
}

/// Make a folder
///
/// Also creates missing parents. Fails with `already_exists` if the folder exists.
#[utoipa::path(
    post, path = "/filesystem.Filesystem/MakeDir", tag = "E2B envd", operation_id = "e2b_make_dir", security(()),
    params(EnvdHeaders), request_body = PathRequest, responses((status = OK, description = "The new folder", body = EntryReply), RpcFailure),
)]
pub(super) async fn make(
    envd: Envd,
    Json(PathRequest { path }): Json<PathRequest>,
) -> Result<Json<EntryReply>> {
    let context = envd.user_context().await?;
    match envd.sandbox.make_folder(context.resolve(&path), context.user).await {
        Ok(made) if made.existed => {
            let message = format!("{} exists already", made.entry.path);
            Err(Error::from(Refusal::new(RefusalKind::AlreadyExists, message)).into())
        }
        // A file has this path. The SDKs would read `already_exists` as "the folder exists".
        Err(Error::Refused(refusal)) if refusal.kind == RefusalKind::AlreadyExists => {
            Err(ApiError::invalid("path", refusal))
        }
        made => Ok(Json(EntryReply { entry: made?.entry.into() })),
    }
}

/// Move a file or folder
///
/// Makes the destination's parents, and replaces a file or an empty folder.
#[utoipa::path(
    post, path = "/filesystem.Filesystem/Move", tag = "E2B envd", operation_id = "e2b_move", security(()),
    params(EnvdHeaders), request_body = Move, responses((status = OK, description = "The moved entry", body = EntryReply), RpcFailure),
)]
pub(super) async fn rename(
    envd: Envd,
    Json(Move { source, destination }): Json<Move>,
) -> Result<Json<EntryReply>> {
    let context = envd.user_context().await?;
    let (from, to) =
        (resolve_non_empty(&context, &source)?, resolve_non_empty(&context, &destination)?);
    Ok(Json(EntryReply { entry: envd.sandbox.rename(from, to, context.user).await?.into() }))
}

/// Remove a file or folder
///
/// A folder is removed with all its contents. A missing path is not an error.
#[utoipa::path(
    post, path = "/filesystem.Filesystem/Remove", tag = "E2B envd", operation_id = "e2b_remove", security(()),
    params(EnvdHeaders), request_body = PathRequest, responses((status = OK, description = "Removed", body = Empty), RpcFailure),
)]
pub(super) async fn remove(
    envd: Envd,
    Json(PathRequest { path }): Json<PathRequest>,
) -> Result<Json<Empty>> {
    envd.sandbox.remove(resolve_non_empty(&envd.user_context().await?, &path)?, true).await?;
    Ok(Json(Empty {}))
}

/// Rejects an empty path, which would resolve to the whole working folder and is probably an unset
/// variable.
fn resolve_non_empty(context: &UserContext, path: &str) -> Result<String> {
    if path.is_empty() {
        Err(ApiError::invalid("path", "must not be empty"))
    } else {
        Ok(context.resolve(path))
    }
}

pub(super) fn name_of(path: &str) -> String {
    path.rsplit('/').find(|name| !name.is_empty()).unwrap_or("/").to_owned()
}

impl From<Entry> for EntryView {
    fn from(entry: Entry) -> Self {
        let is_symlink = entry.link_target.is_some();
        let (kind, letter) = match entry.kind {
            EntryKind::Folder => ("FILE_TYPE_DIRECTORY", 'd'),
            EntryKind::Other if is_symlink => ("FILE_TYPE_SYMLINK", 'L'),
            EntryKind::File | EntryKind::Other => ("FILE_TYPE_FILE", '-'),
        };
        let rights = "rwxrwxrwx".chars().zip((0..9).rev());
        let rights =
            rights.map(|(right, bit)| if entry.mode >> bit & 1 == 1 { right } else { '-' });
        Self {
            name: name_of(&entry.path),
            path: entry.path,
            r#type: kind,
            size: entry.size.to_string(),
            mode: entry.mode & 0o777,
            permissions: [if is_symlink { 'L' } else { letter }]
                .into_iter()
                .chain(rights)
                .collect(),
            owner: entry.owner,
            group: entry.group,
            modified_time: entry.modified_at.try_into().unwrap_or_default(),
            is_symlink,
            symlink_target: entry.link_target,
        }
    }
}
