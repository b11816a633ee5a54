//! The SDKs give up on a reply that stays silent for too long. JSON may begin with spaces, so a slow
//! call sends its header early and then a space at a time.

use std::time::Duration;

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::time::timeout;
use tracing::Instrument;

use super::envelope::Failure;

/// Far inside the SDKs' 300 s, and a usual reverse proxy's 60 s.
pub(super) const RELAXED: Duration = Duration::from_secs(10);

/// A session call's `timeout` is also its client's limit on silence: in seconds for Python, and by
/// mistake in milliseconds for TypeScript 1.2.1, which takes a late poll for a finished job.
pub(super) fn pace_within(timeout: Option<Duration>, typescript: bool) -> Duration {
    let Some(timeout) = timeout else { return RELAXED };
    let pace = if typescript { timeout / 1000 / 8 } else { timeout / 2 };
    pace.clamp(Duration::from_millis(1), RELAXED)
}

/// The reply of `call`, with no silence longer than `pace`.
pub(super) async fn keeping_alive(
    pace: Duration,
    failure: Failure,
    call: impl Future<Output: IntoResponse> + Send + 'static,
) -> Response {
    let mut call = Box::pin(async { call.await.into_response() }.in_current_span());
    if let Ok(response) = timeout(pace, &mut call).await {
        return response;
    }
    let pieces = stream::unfold(Some(call), move |call| async move {
        let mut call = call?;
        Some(match timeout(pace, &mut call).await {
            Ok(response) => (failure.rewrite(response).into_body(), None),
            Err(_) => (Body::from(Bytes::from_static(b" ")), Some(call)),
        })
    });
    // The second header asks nginx to pass the spaces on as they come.
    let headers =
        [(header::CONTENT_TYPE.as_str(), "application/json"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(pieces.flat_map(Body::into_data_stream))).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ApiError;

    async fn body_after(seconds: u64) -> String {
        let call = async move {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            ApiError::invalid("field", "cause")
        };
        let response = Failure::Plain.rewrite(keeping_alive(RELAXED, Failure::Plain, call).await);
        assert_eq!(response.status(), 200);
        let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
        String::from_utf8(body.into()).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_reply_is_the_quick_one_behind_spaces() {
        let quick = body_after(9).await;
        assert!(quick.starts_with(r#"{"status":"Failed""#), "{quick}");
        assert_eq!(body_after(315).await, " ".repeat(30) + &quick);
    }
}
