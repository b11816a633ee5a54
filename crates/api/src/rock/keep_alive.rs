//! Keeps slow replies from timing out. The SDKs give up after a long silence, and JSON may begin
//! with spaces, so a slow call sends its headers early and then one space at intervals.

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

use super::envelope::FailureFormat;

/// Well below the SDKs' 300 s timeout and a typical reverse proxy's 60 s.
pub(super) const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// The keep-alive interval for a session call. The SDKs also use the call's `timeout` as their read
/// timeout: Python in seconds, and TypeScript 1.2.1 by mistake in milliseconds. TypeScript treats a
/// poll that times out as a finished job.
pub(super) fn keep_alive_interval(timeout: Option<Duration>, typescript: bool) -> Duration {
    let Some(timeout) = timeout else { return KEEP_ALIVE_INTERVAL };
    let interval = if typescript { timeout / 1000 / 8 } else { timeout / 2 };
    interval.clamp(Duration::from_millis(1), KEEP_ALIVE_INTERVAL)
}

/// Returns the response of `call`, sending a space every `interval` until it is ready.
pub(super) async fn with_keep_alive(
    interval: Duration,
    failure: FailureFormat,
    call: impl Future<Output: IntoResponse> + Send + 'static,
) -> Response {
    let mut call = Box::pin(async { call.await.into_response() }.in_current_span());
    if let Ok(response) = timeout(interval, &mut call).await {
        return response;
    }
    let pieces = stream::unfold(Some(call), move |call| async move {
        let mut call = call?;
        Some(match timeout(interval, &mut call).await {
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
        let response = FailureFormat::Plain
            .rewrite(with_keep_alive(KEEP_ALIVE_INTERVAL, FailureFormat::Plain, call).await);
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
