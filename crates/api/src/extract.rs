//! Extractors that reject a request with an [`ApiError`] naming the invalid field.

use std::io;

use axum::{
    body::HttpBody,
    extract::{FromRequest, FromRequestParts, Request},
    http::{HeaderMap, StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use sandgate_control::{Error, Upload};
use sandgate_model::{ByteSize, Tags};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    error::{ApiError, Result},
    limits::{RequestPermit, SMALL_BODY, too_large},
    reply,
};

/// ROCK's `write_file` carries a whole file in its JSON.
const MAX_JSON: ByteSize = ByteSize::mib(64);
/// An upload up to this size is buffered, so that it can be sent again if the link breaks.
const MAX_BUFFERED_UPLOAD: ByteSize = ByteSize::mib(1);

/// A JSON body. `Content-Type` is ignored, because `curl -d` sends the wrong type. An empty body
/// means `{}`.
pub(crate) struct Json<T>(pub(crate) T);
pub(crate) struct Query<T>(pub(crate) T);
pub(crate) struct Path<T>(pub(crate) T);

/// A body or a query that must be empty, so that a misplaced option is refused.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Nothing {}

/// A raw request body to upload to a sandbox.
pub(crate) struct Content(pub(crate) Upload);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse_json(&read_body(request, MAX_JSON).await?).map(Self)
    }
}

pub(crate) fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    // serde would fill a struct from a list, by the order of its fields.
    if bytes.trim_ascii_start().starts_with(b"[") {
        return Err(ApiError::invalid("body", "expected an object, not a list"));
    }
    let mut json =
        serde_json::Deserializer::from_slice(if bytes.is_empty() { b"{}" } else { bytes });
    let broken = |cause| {
        ApiError::new(
            StatusCode::BAD_REQUEST,
            "invalid_json",
            format!("the body is not JSON: {cause}"),
        )
    };
    match serde_path_to_error::deserialize(&mut json) {
        Ok(value) => json.end().map(|()| value).map_err(broken),
        Err(error) if !error.inner().is_data() => Err(broken(error.into_inner())),
        Err(error) => Err(Error::Invalid(error.to_string()).into()),
    }
}

async fn read_body(request: Request, limit: ByteSize) -> Result<Bytes> {
    if request.body().size_hint().lower() > limit.0 {
        return Err(too_large(limit));
    }
    let permit = RequestPermit::of(request.extensions());
    let (mut chunks, mut bytes) = (chunks(request), Vec::new());
    while let Some(chunk) = chunks.try_next().await.map_err(Error::Upload)? {
        match (bytes.len() + chunk.len()) as u64 {
            length if length > limit.0 => return Err(too_large(limit)),
            length if length > SMALL_BODY => permit.reserve_body(limit.0).await?,
            _ => {}
        }
        bytes.extend_from_slice(&chunk);
    }
    permit.shrink_reservation(bytes.len());
    Ok(bytes.into())
}

pub(crate) fn chunks(request: Request) -> sandgate_link::Payload {
    request.into_body().into_data_stream().map_err(io::Error::other).boxed()
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        reply::json(&self.0)
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        Ok(Self(query.map_err(|rejection| Error::Invalid(rejection.body_text()))?.0))
    }
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        // A malformed id cannot match anything, so it is reported as not found.
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        Ok(Self(
            path.map_err(|rejection| {
                ApiError::new(StatusCode::NOT_FOUND, "not_found", rejection.body_text())
            })?
            .0,
        ))
    }
}

impl<S: Sync> FromRequest<S> for Content {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        Ok(Self(match request.body().size_hint().exact() {
            Some(size) if size <= MAX_BUFFERED_UPLOAD.0 => {
                Upload::Whole(read_body(request, MAX_BUFFERED_UPLOAD).await?)
            }
            _ => Upload::Stream(chunks(request)),
        }))
    }
}

/// A header's text, unless it is missing or blank.
pub(crate) fn header_text(headers: &HeaderMap, name: &str) -> Option<String> {
    let text = String::from_utf8_lossy(headers.get(name)?.as_bytes());
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// Reads tags from ROCK's headers, which every dialect accepts.
pub(crate) fn header_tags(headers: &HeaderMap) -> Tags {
    Tags {
        user: header_text(headers, "x-user-id"),
        experiment: header_text(headers, "x-experiment-id"),
        namespace: header_text(headers, "x-namespace"),
        ..Tags::default()
    }
}

pub(crate) fn idempotency_key(headers: &HeaderMap) -> Option<String> {
    header_text(headers, "idempotency-key")
}
