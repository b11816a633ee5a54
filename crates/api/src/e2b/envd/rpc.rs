//! The Connect protocol, in its JSON form, which is all that E2B's SDKs speak.
//!
//! A unary call has a JSON body each way. A stream is a sequence of frames. Its HTTP status is
//! always 200, and its last frame says whether it failed.

use std::{convert::Infallible, time::Duration};

use axum::{
    body::Body,
    extract::{FromRequest, Request},
    http::{HeaderMap, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use bytes::BytesMut;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use sandgate_control::Error;
use sandgate_link::Payload;
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::json;
use tokio::time::{Instant, timeout_at};
use utoipa::{
    IntoResponses, ToSchema,
    openapi::{ObjectBuilder, Type, schema::SchemaType},
};

use super::frame::{Frame, MAX_MESSAGE_BYTES, take_message};
use crate::{
    e2b::errors::{self, not_running},
    error::{ApiError, Result},
    extract::{Json, chunks, header_text, parse_json},
    limits::{RequestPermit, SMALL_BODY},
};

const STREAM_TYPE: &str = "application/connect+json";
const KEEPALIVE_SECONDS: u64 = 50;

#[derive(Serialize, ToSchema, IntoResponses)]
#[response(status = "default", description = "Why the call failed")]
#[schema(as = e2b::RpcError)]
pub(super) struct RpcFailure {
    #[schema(schema_with = code_or_status)]
    code: &'static str,
    message: String,
}

fn code_or_status() -> ObjectBuilder {
    let meaning = "One of Connect's codes, such as `not_found`, or the HTTP status if the call did not get as far as the sandbox.";
    ObjectBuilder::new()
        .schema_type(SchemaType::from_iter([Type::String, Type::Integer]))
        .description(Some(meaning))
}

#[derive(Serialize, ToSchema)]
#[schema(as = e2b::Empty)]
pub(super) struct Empty {}

/// Reads the messages of a streaming request.
pub(super) struct Frames {
    body: Payload,
    unread: BytesMut,
    permit: RequestPermit,
}

/// Middleware that rejects anything but uncompressed JSON, and converts errors to Connect's format.
pub(super) async fn enforce_protocol(request: Request, next: Next) -> Response {
    let headers = request.headers();
    let text = |name| header_text(headers, name).unwrap_or_default();
    let kind = text("content-type");
    let compressed = ["content-encoding", "connect-content-encoding"]
        .into_iter()
        .any(|name| !matches!(text(name).as_str(), "" | "identity"));
    if compressed || kind.contains("proto") || kind.contains("grpc") {
        let message = "this gateway speaks Connect in uncompressed JSON only";
        let refusal = ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported", message);
        return errors::render(refusal.into_response(), errors::sandbox);
    }
    errors::render(next.run(request).await, |error| {
        let (status, failure) = classify(error);
        if error.status == StatusCode::UNAUTHORIZED || not_running(error).is_some() {
            // At E2B these errors come from the proxy in front of envd, so they are plain HTTP errors.
            errors::sandbox(error)
        } else if kind.starts_with(STREAM_TYPE) {
            ([(header::CONTENT_TYPE, STREAM_TYPE)], last_frame(Some(error)).0).into_response()
        } else {
            (status, Json(failure)).into_response()
        }
    })
}

fn classify(error: &ApiError) -> (StatusCode, RpcFailure) {
    let gone = not_running(error);
    let (status, code) = match (error.status.as_u16(), error.code) {
        _ if gone.is_some() => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        (_, "already_exists") => (StatusCode::CONFLICT, "already_exists"),
        (400 | 413 | 422, _) => (StatusCode::BAD_REQUEST, "invalid_argument"),
        (403, _) => (StatusCode::FORBIDDEN, "permission_denied"),
        (404, _) => (StatusCode::NOT_FOUND, "not_found"),
        (409 | 421, _) => (StatusCode::BAD_REQUEST, "failed_precondition"),
        (429, _) => (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
        (503, _) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        (504, _) => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
    };
    (status, RpcFailure { code, message: gone.unwrap_or_else(|| error.message.clone()) })
}

pub(super) fn deadline_exceeded(message: &str) -> ApiError {
    ApiError::new(StatusCode::GATEWAY_TIMEOUT, "timeout", message)
}

/// Parses `Connect-Timeout-Ms`. Zero means no limit.
pub(super) fn time_limit(headers: &HeaderMap) -> Result<Option<Duration>> {
    // The protocol allows ten digits.
    let parse = |text: String| text.parse::<u64>().ok().filter(|_| text.len() <= 10);
    let malformed = || ApiError::invalid("Connect-Timeout-Ms", "expected up to ten digits");
    let millis =
        header_text(headers, "connect-timeout-ms").map(|text| parse(text).ok_or_else(malformed));
    Ok(millis.transpose()?.filter(|millis| *millis > 0).map(Duration::from_millis))
}

impl<S: Sync> FromRequest<S> for Frames {
    type Rejection = Infallible;

    async fn from_request(request: Request, _: &S) -> std::result::Result<Self, Infallible> {
        let permit = RequestPermit::of(request.extensions());
        Ok(Self { body: chunks(request), unread: BytesMut::new(), permit })
    }
}

impl Frames {
    pub(super) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let too_long = |cause| ApiError::invalid("body", cause);
        loop {
            if let Some(message) = take_message(&mut self.unread).map_err(too_long)? {
                return parse_json(&message).map(Some);
            }
            if self.unread.len() as u64 > SMALL_BODY {
                self.permit.reserve_body(MAX_MESSAGE_BYTES as u64).await?;
            }
            match self.body.try_next().await.map_err(Error::Upload)? {
                Some(chunk) => self.unread.extend_from_slice(&chunk),
                None if self.unread.is_empty() => return Ok(None),
                None => return Err(ApiError::invalid("body", "it ends inside a Connect frame")),
            }
        }
    }

    /// Returns the request's single message. Reads the body to its end, so that the connection can
    /// be reused.
    pub(super) async fn only<T: DeserializeOwned>(mut self) -> Result<T> {
        let messages = (self.next().await?, self.next::<IgnoredAny>().await?);
        // Release the body's memory now, because the reply may last as long as a process runs.
        self.permit.shrink_reservation(0);
        match messages {
            (Some(message), None) => Ok(message),
            _ => Err(ApiError::invalid("body", "expected one Connect frame")),
        }
    }
}

fn last_frame(error: Option<&ApiError>) -> Frame {
    Frame::last(&error.map_or(json!({}), |error| json!({"error": classify(error).1})))
}

/// Streams `messages` until the first error or until `limit` passes. Sends `keepalive` during silences.
pub(super) fn reply(
    headers: &HeaderMap,
    limit: Option<Duration>,
    keepalive: &'static str,
    messages: impl Stream<Item = Result<Frame>> + Send + 'static,
) -> Response {
    let asked = header_text(headers, "keepalive-ping-interval").and_then(|text| text.parse().ok());
    let silence =
        Duration::from_secs(asked.unwrap_or(KEEPALIVE_SECONDS).clamp(1, KEEPALIVE_SECONDS));
    let deadline = limit.map(|limit| Instant::now() + limit);
    let frames = stream::unfold(Some(messages.boxed()), move |messages| async move {
        let mut messages = messages?;
        let now = Instant::now();
        let next = match deadline {
            Some(deadline) if deadline <= now => {
                Ok(Some(Err(deadline_exceeded("the stream's time is up"))))
            }
            _ => {
                timeout_at((now + silence).min(deadline.unwrap_or(now + silence)), messages.next())
                    .await
            }
        };
        Some(match next {
            Ok(Some(Ok(message))) => (message, Some(messages)),
            Ok(Some(Err(error))) => (last_frame(Some(&error)), None),
            Ok(None) => (last_frame(None), None),
            Err(_) => (Frame::joined(&[keepalive.as_bytes()]), Some(messages)),
        })
    });
    let body = Body::from_stream(frames.map(|frame| Ok::<_, Infallible>(frame.0)));
    ([(header::CONTENT_TYPE, STREAM_TYPE)], body).into_response()
}

/// Frames a short message, as the text of an example in the OpenAPI document.
pub(super) fn example(messages: &[&str]) -> String {
    let frames = messages.iter().map(|message| Frame::joined(&[message.as_bytes()]).0);
    frames.map(|frame| String::from_utf8_lossy(&frame).into_owned()).collect()
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;
    use crate::limits::{Capacity, Limits};

    #[tokio::test]
    async fn a_stream_that_ends_inside_a_frame_is_not_whole() {
        let whole = example(&["1", "22"]);
        for length in 7..whole.len() {
            let body = stream::iter([Ok(whole[..length].to_owned().into())]).boxed();
            let permit = Capacity::new(Limits::default()).permit(0);
            let mut frames = Frames { body, unread: BytesMut::new(), permit };
            assert_eq!(frames.next().await.unwrap(), Some(1));
            assert!(frames.next::<u8>().await.is_err(), "{length}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_stream_is_kept_alive_until_its_limit() {
        let response =
            reply(&HeaderMap::new(), Some(Duration::from_secs(120)), "{}", stream::pending());
        let (started, body) =
            (Instant::now(), response.into_body().collect().await.unwrap().to_bytes());
        assert_eq!(started.elapsed().as_secs(), 120);
        assert!(body.starts_with(example(&["{}", "{}"]).as_bytes()));
        assert!(String::from_utf8_lossy(&body).contains(r#"{"error":{"code":"deadline_exceeded""#));
    }
}
