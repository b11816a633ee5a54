//! Gives each request an id for logs and the response, and adds a `Server-Timing` header.

use std::time::Duration;

use axum::{
    extract::{MatchedPath, Request},
    http::HeaderValue,
    middleware::Next,
    response::Response,
};
use sandgate_control::time_in_sandboxes;
use tokio::time::Instant;
use tracing::Instrument;

use crate::{error::ApiError, extract::header_text};

const REQUEST_ID: &str = "x-request-id";
const MAX_ID_LENGTH: usize = 128;

pub(crate) async fn trace(request: Request, next: Next) -> Response {
    let id = header_text(request.headers(), REQUEST_ID)
        .filter(|id| id.len() <= MAX_ID_LENGTH)
        .unwrap_or_else(|| format!("{:016x}", rand::random::<u64>()));
    // Log the route and the error code. The URL and the error message may contain secrets.
    let route = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    let span = tracing::info_span!("request", request_id = id, method = %request.method(), route);
    let started = Instant::now();
    let (mut response, in_sandbox) =
        time_in_sandboxes(next.run(request)).instrument(span.clone()).await;
    let total = started.elapsed();

    let (status, duration_us) = (response.status().as_u16(), total.as_micros() as u64);
    span.in_scope(|| match response.extensions().get::<ApiError>() {
        Some(error) => tracing::info!(status, duration_us, code = error.code, "refused"),
        None => tracing::debug!(status, duration_us, "served"),
    });
    for (name, value) in [(REQUEST_ID, id), ("server-timing", server_timing(total, in_sandbox))] {
        if let Ok(value) = HeaderValue::try_from(value) {
            response.headers_mut().insert(name, value);
        }
    }
    response
}

/// A call that does not reach a sandbox agent, such as a start, gets only a total, since most of
/// its time is the backend's.
fn server_timing(total: Duration, in_sandbox: Duration) -> String {
    let entry = |name, time: Duration| format!("{name};dur={:.3}", time.as_secs_f64() * 1000.0);
    if in_sandbox.is_zero() {
        entry("total", total)
    } else {
        format!(
            "{}, {}",
            entry("gateway", total.saturating_sub(in_sandbox)),
            entry("sandbox", in_sandbox)
        )
    }
}
