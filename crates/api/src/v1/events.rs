//! Server-sent events.

use std::convert::Infallible;

use axum::response::{
    IntoResponse, Response,
    sse::{Event, KeepAlive, Sse},
};
use futures::{Stream, StreamExt};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use crate::error::ApiError;

/// One server-sent event.
#[derive(ToSchema)]
#[expect(dead_code, reason = "only for the OpenAPI document")]
pub(super) struct ServerEvent {
    event: String,
    /// JSON.
    data: String,
    id: Option<String>,
}

pub(super) fn event(name: &str, data: impl Serialize) -> Event {
    Event::default().event(name).json_data(data).expect("events are plain data")
}

/// Streams the events. The HTTP status has already been sent, so a failure becomes an event named `error`.
pub(super) fn respond(
    events: impl Stream<Item = sandgate_control::Result<Event>> + Send + 'static,
) -> Response {
    let events = events.map(|result| {
        Ok::<_, Infallible>(result.map_err(ApiError::from).unwrap_or_else(|error| {
            let (code, retryable) = (error.code, error.retryable());
            event("error", json!({"code": code, "detail": error.message, "retryable": retryable}))
        }))
    });
    // Asks nginx, the usual ingress, not to buffer the events.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default()))
        .into_response()
}
