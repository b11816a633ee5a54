//! Single files, as raw bytes.

use axum::{http::HeaderMap, response::Response};
use sandgate_link::calls::WriteFile;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    auth::{RunningSandbox, SandboxPath},
    download,
    error::{Problem, Result},
    extract::{Content, Json, Query},
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Source {
    /// An absolute path, or one relative to the sandbox's working directory.
    #[param(example = "/etc/passwd")]
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Destination {
    /// An absolute path, or one relative to the sandbox's working directory.
    #[param(example = "/tmp/hello.txt")]
    path: String,
    /// The owner of new files and folders. The sandbox's user by default.
    user: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Written {
    bytes: u64,
}

/// Read a file
///
/// Streams a regular file of any size.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/files", tag = "Files", operation_id = "read_file",
    params(SandboxPath, Source, ("Range" = Option<String>, Header, description = "One range, such as `bytes=0-99` or `bytes=-100`")),
    responses(
        (status = OK, description = "The file", body = String, content_type = "application/octet-stream"),
        (status = PARTIAL_CONTENT, description = "The range", body = String, content_type = "application/octet-stream"),
        Problem,
    ),
)]
pub(super) async fn read(
    RunningSandbox(sandbox): RunningSandbox,
    Query(Source { path }): Query<Source>,
    headers: HeaderMap,
) -> Result<Response> {
    download::respond(&sandbox, path, &headers).await
}

/// Write a file
///
/// Streams the body into the file, creating missing parent folders. The file is replaced
/// atomically, and keeps its mode and owner.
#[utoipa::path(
    put, path = "/v1/sandboxes/{id}/files", tag = "Files", operation_id = "write_file", params(SandboxPath, Destination),
    request_body(content = String, content_type = "application/octet-stream", example = "hello"),
    responses((status = OK, description = "The data was written", body = Written), Problem),
)]
pub(super) async fn write(
    RunningSandbox(sandbox): RunningSandbox,
    Query(Destination { path, user }): Query<Destination>,
    Content(content): Content,
) -> Result<Json<Written>> {
    let written = sandbox.write_file(WriteFile { path, user }, content).await?;
    Ok(Json(Written { bytes: written.bytes }))
}
