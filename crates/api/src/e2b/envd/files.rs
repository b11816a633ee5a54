//! Reading and writing whole files.

use std::io;

use axum::{
    body::Body,
    extract::{FromRequest, Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::Response,
};
use futures::{StreamExt, TryStreamExt, stream};
use sandgate_control::{Error, Upload};
use sandgate_link::{Payload, calls::WriteFile};
use sandgate_model::ByteSize;
use serde::Serialize;
use utoipa::ToSchema;

use super::{
    access::{Envd, EnvdHeaders, FileQuery, UserContext},
    folders::name_of,
    gzip,
};
use crate::{
    App, download,
    e2b::errors::{Failure, unsupported},
    error::{ApiError, Result},
    extract::{Content, Json, Query, header_text},
    form::{Form, malformed},
    limits::RequestPermit,
};

/// The most that the form parser may buffer between the contents of two files.
const MAX_BUFFERED: ByteSize = ByteSize::mib(32);

#[derive(Serialize, ToSchema)]
#[schema(as = e2b::WrittenFile)]
pub(super) struct Written {
    name: String,
    path: String,
    r#type: &'static str,
}

/// Read a file
///
/// Supports the `Range` header. The response is compressed only if `Accept-Encoding` is exactly `gzip`.
#[utoipa::path(
    get, path = "/files", tag = "E2B envd", operation_id = "e2b_read_file", security(()), params(EnvdHeaders, FileQuery),
    responses((status = OK, description = "The file", body = String, content_type = "application/octet-stream"), Failure),
)]
pub(super) async fn read(
    State(app): State<App>,
    permit: RequestPermit,
    Query(query): Query<FileQuery>,
    headers: HeaderMap,
) -> Result<Response> {
    let envd = Envd::for_file(&app, &permit, &headers, &query, "read").await?;
    let path = envd.user_context().await?.resolve(query.path.as_deref().unwrap_or_default());
    let mut response = download::respond(&envd.sandbox, path, &headers).await?;
    if response.status() != StatusCode::OK
        || header_text(&headers, "accept-encoding").as_deref() != Some("gzip")
    {
        return Ok(response);
    }
    response.headers_mut().remove(header::CONTENT_LENGTH);
    response.headers_mut().insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    Ok(response.map(|body| {
        Body::from_stream(gzip::compress(body.into_data_stream().map_err(io::Error::other).boxed()))
    }))
}

/// Write files
///
/// The body is one file's bytes, or a multipart form with parts named `file`. It may be gzipped.
/// Each file is replaced atomically, and missing parent folders are created.
#[utoipa::path(
    post, path = "/files", tag = "E2B envd", operation_id = "e2b_write_files", security(()), params(EnvdHeaders, FileQuery),
    request_body(content = String, content_type = "application/octet-stream", example = "hello"),
    responses((status = OK, description = "The written files", body = Vec<Written>), Failure),
)]
pub(super) async fn write(
    State(app): State<App>,
    permit: RequestPermit,
    Query(query): Query<FileQuery>,
    headers: HeaderMap,
    request: Request,
) -> Result<Json<Vec<Written>>> {
    let envd = Envd::for_file(&app, &permit, &headers, &query, "write").await?;
    let Content(content) = Content::from_request(request, &app).await?;
    if headers.keys().any(|name| name.as_str().starts_with("x-metadata-")) {
        return Err(unsupported("metadata on files"));
    }
    let content = match header_text(&headers, "content-encoding").as_deref() {
        None | Some("identity") => content,
        Some("gzip") => Upload::Stream(gzip::decompress(as_stream(content))),
        Some(other) => return Err(unsupported(format_args!("the content encoding `{other}`"))),
    };
    let (context, path) = (envd.user_context().await?, query.path.filter(|path| !path.is_empty()));
    let kind = header_text(&headers, "content-type").unwrap_or_default();
    if !kind.to_ascii_lowercase().starts_with("multipart/") {
        let path =
            path.ok_or_else(|| ApiError::invalid("path", "a body that is not a form needs one"))?;
        return Ok(Json(vec![write_one(&envd, &context, &path, content).await?]));
    }
    Ok(Json(write_form(&envd, &context, path, &kind, content).await?))
}

async fn write_form(
    envd: &Envd,
    context: &UserContext,
    path: Option<String>,
    content_type: &str,
    content: Upload,
) -> Result<Vec<Written>> {
    let small = matches!(content, Upload::Whole(_));
    let mut parts = Form::new(
        content_type,
        as_stream(content),
        MAX_BUFFERED,
        "it has too much outside any file",
    )?;
    let mut written = Vec::new();
    while let Some(part) = parts.next().await? {
        if part.name() != Some("file") {
            continue;
        }
        if path.is_some() && !written.is_empty() {
            return Err(ApiError::invalid("path", "it names one file, and the form has several"));
        }
        let target = path.as_deref().or(part.file_name()).map(String::from);
        let target = target
            .ok_or_else(|| ApiError::invalid("path", "give it, or a file name for each part"))?;
        let content = if small {
            Upload::Whole(part.bytes().await.map_err(malformed)?)
        } else {
            parts.stream(part)
        };
        written.push(write_one(envd, context, &target, content).await?);
    }
    if written.is_empty() {
        Err(Error::invalid("form", "it has no part named `file`").into())
    } else {
        Ok(written)
    }
}

async fn write_one(
    envd: &Envd,
    context: &UserContext,
    path: &str,
    content: Upload,
) -> Result<Written> {
    let path = context.resolve(path);
    envd.sandbox
        .write_file(WriteFile { path: path.clone(), user: context.user.clone() }, content)
        .await?;
    Ok(Written { name: name_of(&path), path, r#type: "file" })
}

fn as_stream(content: Upload) -> Payload {
    match content {
        Upload::None => stream::empty().boxed(),
        Upload::Whole(bytes) => stream::iter([Ok(bytes)]).boxed(),
        Upload::Stream(payload) => payload,
    }
}
