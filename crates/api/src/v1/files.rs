//! Single files, as raw bytes.

use axum::{
    body::Body,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use sandgate_link::calls::{Range, ReadFile, Reading, WriteFile};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    auth::{SandboxPath, Target},
    error::{ApiError, Problem, Result},
    extract::{Content, Json, Query, header_text},
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Source {
    /// Absolute, or from the sandbox's working directory.
    #[param(example = "/etc/passwd")]
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Destination {
    /// Absolute, or from the sandbox's working directory.
    #[param(example = "/tmp/hello.txt")]
    path: String,
    /// Who owns what is created, if not the sandbox's user.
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
    Target(sandbox): Target,
    Query(Source { path }): Query<Source>,
    headers: HeaderMap,
) -> Result<Response> {
    let malformed =
        || ApiError::invalid("Range", "expected one range, such as `bytes=0-99` or `bytes=-100`");
    let range = header_text(&headers, "range")
        .map(|text| parse_range(&text).ok_or_else(malformed))
        .transpose()?;
    let (Reading { file_size, start, length }, payload) =
        sandbox.read_file(ReadFile { path, range }).await?;
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
        (header::CONTENT_LENGTH, length.to_string()),
    ];
    let whole = (headers, Body::from_stream(payload));
    match (range, length) {
        (None, _) => Ok(whole.into_response()),
        (Some(_), 0) => {
            let message = format!("the range is outside the file, which has {file_size} bytes");
            Err(ApiError::new(StatusCode::RANGE_NOT_SATISFIABLE, "range_outside_file", message))
        }
        (Some(_), _) => {
            let span = format!("bytes {start}-{}/{file_size}", start.saturating_add(length - 1));
            Ok((StatusCode::PARTIAL_CONTENT, [(header::CONTENT_RANGE, span)], whole)
                .into_response())
        }
    }
}

/// Write a file
///
/// Streams the body into the file, making its folders. The file is replaced at once or not at all,
/// and keeps its mode and owner.
#[utoipa::path(
    put, path = "/v1/sandboxes/{id}/files", tag = "Files", operation_id = "write_file", params(SandboxPath, Destination),
    request_body(content = String, content_type = "application/octet-stream", example = "hello"),
    responses((status = OK, description = "It is written", body = Written), Problem),
)]
pub(super) async fn write(
    Target(sandbox): Target,
    Query(Destination { path, user }): Query<Destination>,
    Content(content): Content,
) -> Result<Json<Written>> {
    let written = sandbox.write_file(WriteFile { path, user }, content).await?;
    Ok(Json(Written { bytes: written.bytes }))
}

fn parse_range(text: &str) -> Option<Range> {
    Some(match text.strip_prefix("bytes=")?.split_once('-')? {
        ("", last) => Range::Last(last.parse().ok()?),
        (start, "") => Range::From { start: start.parse().ok()?, length: None },
        (start, end) => {
            let start = start.parse().ok()?;
            let length = end.parse::<u64>().ok()?.checked_sub(start)?.saturating_add(1);
            Range::From { start, length: Some(length) }
        }
    })
}
