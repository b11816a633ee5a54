//! Gives each request an id, in its log lines and its response.

use axum::{
    extract::{MatchedPath, Request},
    http::HeaderValue,
    middleware::Next,
    response::Response,
};
use tokio::time::Instant;
use tracing::Instrument;

use crate::{error::ApiError, extract::header_text};

const REQUEST_ID: &str = "x-request-id";
const MAX_ID_LENGTH: usize = 128;

pub(crate) async fn trace(request: Request, next: Next) -> Response {
    let id = header_text(request.headers(), REQUEST_ID)
        .filter(|id| id.len() <= MAX_ID_LENGTH)
        .unwrap_or_else(|| format!("{:016x}", rand::random::<u64>()));
    // The route and not the URL, and below the code and not the message: those may hold secrets.
    let route = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    let span = tracing::info_span!("request", request_id = id, method = %request.method(), route);
    let started = Instant::now();
    let mut response = next.run(request).instrument(span.clone()).await;

    let (status, duration_us) = (response.status().as_u16(), started.elapsed().as_micros() as u64);
    span.in_scope(|| match response.extensions().get::<ApiError>() {
        Some(error) => tracing::info!(status, duration_us, code = error.code, "refused"),
        None => tracing::debug!(status, duration_us, "served"),
    });
    if let Ok(id) = HeaderValue::try_from(id) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}
