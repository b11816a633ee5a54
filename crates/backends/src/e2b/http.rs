//! Sends requests to E2B, retries them where that is safe, and classifies their errors.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, header::HeaderMap, redirect};
use sandgate_model::HttpUrl;
use serde::{Deserialize, de::DeserializeOwned};

use crate::{BackendError, ErrorKind, error::Result, http};

/// Slightly longer than E2B's own limit of 70 s for a request.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(80);
const RETRIES: usize = 6;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// Responses are limited in size because they may come from the workload, which can take over the
/// sandbox agent's port.
const MAX_REPLY: usize = 4 << 20;

#[derive(Clone)]
pub(super) struct Endpoint {
    client: Client,
    base: HttpUrl,
}

/// A failed request. `status` is `None` if there was no response.
#[derive(Debug)]
pub(super) struct RequestError {
    pub status: Option<StatusCode>,
    pub error: BackendError,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ErrorBody {
    message: String,
    error_code: Option<String>,
}

impl Endpoint {
    pub(super) fn pair(urls: [HttpUrl; 2]) -> Result<[Self; 2]> {
        // Over HTTP/2, E2B's edge allows 100 streams on a connection, and no upgrades.
        let client = http::client().http1_only().redirect(redirect::Policy::none());
        let client = client.build().map_err(BackendError::permanent)?;
        Ok(urls.map(|base| Self { client: client.clone(), base }))
    }

    /// Each segment of the path is escaped.
    pub(super) fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.client.request(method, self.base.join(path.iter().copied()))
    }
}

/// Sends a request. Retries only if the response shows that the request had no effect.
pub(super) async fn send(request: RequestBuilder) -> Result<Response, RequestError> {
    let mut delays = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_times(RETRIES)
        .with_jitter()
        .build();
    let malformed = || BackendError::permanent("the request to E2B is malformed");
    let (client, request) = request.build_split();
    let request = request.map_err(|_| malformed())?;
    loop {
        let attempt = request.try_clone().ok_or_else(malformed)?;
        let response = client.execute(attempt).await.map_err(transport_error)?;
        let (status, headers) = (response.status(), response.headers().clone());
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body: ErrorBody = json(response).await.unwrap_or_default();
        let kind = classify(request.method(), status, &headers, &body);
        let asked = header(&headers, "retry-after")
            .and_then(|seconds| seconds.parse().ok())
            .map(Duration::from_secs);
        match delays.next().filter(|_| kind == ErrorKind::Retryable) {
            Some(delay) => {
                tokio::time::sleep(asked.unwrap_or_default().min(MAX_RETRY_AFTER) + delay).await
            }
            None => {
                let message = format!("E2B answered {status}: {:.500}", body.message);
                return Err(RequestError {
                    status: Some(status),
                    error: BackendError { kind, message },
                });
            }
        }
    }
}

fn classify(
    method: &Method,
    status: StatusCode,
    headers: &HeaderMap,
    body: &ErrorBody,
) -> ErrorKind {
    let code = body.error_code.as_deref().unwrap_or_default();
    match (header(headers, "should-retry"), status.as_u16()) {
        (_, 429) if body.message.to_lowercase().contains("concurrent") => ErrorKind::NoCapacity,
        _ if code == "sandbox_capacity_unavailable" => ErrorKind::NoCapacity,
        (Some("false"), _) => ErrorKind::Permanent,
        (Some("true"), _) | (_, 429 | 503) => ErrorKind::Retryable,
        _ if code == "idempotency_in_progress" => ErrorKind::Retryable,
        _ if code == "idempotency_outcome_unknown" => ErrorKind::Undetermined,
        // The sandbox is changing state.
        (_, 409) if code.is_empty() => ErrorKind::Undetermined,
        // A read has no effect. A 502 is left out, since it means that a sandbox or its port is closed.
        (_, 500) if method == Method::GET => ErrorKind::Retryable,
        (_, 500..) => ErrorKind::Undetermined,
        _ => ErrorKind::Permanent,
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(super) fn transport_error(error: reqwest::Error) -> BackendError {
    let message = format!("no answer from E2B: {}", http::root_cause(&error));
    if error.is_connect() {
        BackendError::retryable(message)
    } else {
        BackendError::undetermined(message)
    }
}

pub(super) async fn json<T: DeserializeOwned>(response: Response) -> Result<T> {
    let body = http::read_limited_body(MAX_REPLY, response).await.map_err(transport_error)?;
    let body = body.ok_or_else(|| BackendError::undetermined("E2B's answer is too large"))?;
    serde_json::from_slice(&body).map_err(|cause| {
        BackendError::undetermined(format_args!("E2B's answer makes no sense: {cause}"))
    })
}

/// Turns a 404 response into `None`.
pub(super) fn if_found<T>(outcome: Result<T, RequestError>) -> Result<Option<T>> {
    match outcome {
        Err(RequestError { status: Some(StatusCode::NOT_FOUND), .. }) => Ok(None),
        other => Ok(Some(other?)),
    }
}

impl From<BackendError> for RequestError {
    fn from(error: BackendError) -> Self {
        Self { status: None, error }
    }
}

impl From<RequestError> for BackendError {
    fn from(failure: RequestError) -> Self {
        failure.error
    }
}
