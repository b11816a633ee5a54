//! Requests to E2B: which answers are waited out, and what the others mean.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, header::HeaderMap, redirect};
use sandgate_model::HttpUrl;
use serde::{Deserialize, de::DeserializeOwned};

use crate::{BackendError, ErrorKind, error::Result, http};

/// E2B gives itself 70 s for a request.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(80);
const RETRIES: usize = 6;
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A reply may come from the workload, which can listen where the agent did.
const MAX_REPLY: usize = 4 << 20;

#[derive(Clone)]
pub(super) struct Endpoint {
    client: Client,
    base: HttpUrl,
}

/// An answer that is no success, or the lack of one.
#[derive(Debug)]
pub(super) struct Fault {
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

/// Sends it again only when the answer says that it was not carried out.
pub(super) async fn send(request: RequestBuilder) -> Result<Response, Fault> {
    let mut delays = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_times(RETRIES)
        .with_jitter()
        .build();
    loop {
        let attempt = request
            .try_clone()
            .ok_or_else(|| BackendError::permanent("the request to E2B is malformed"))?;
        let response = attempt.send().await.map_err(unanswered)?;
        let (status, headers) = (response.status(), response.headers().clone());
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body: ErrorBody = json(response).await.unwrap_or_default();
        let kind = classify(status, &headers, &body);
        let asked = header(&headers, "retry-after")
            .and_then(|seconds| seconds.parse().ok())
            .map(Duration::from_secs);
        match delays.next().filter(|_| kind == ErrorKind::Retryable) {
            Some(delay) => {
                tokio::time::sleep(asked.unwrap_or_default().min(LONGEST_WAIT) + delay).await
            }
            None => {
                let message = format!("E2B answered {status}: {:.500}", body.message);
                return Err(Fault { status: Some(status), error: BackendError { kind, message } });
            }
        }
    }
}

fn classify(status: StatusCode, headers: &HeaderMap, body: &ErrorBody) -> ErrorKind {
    let code = body.error_code.as_deref().unwrap_or_default();
    match (header(headers, "should-retry"), status.as_u16()) {
        (_, 429) if body.message.to_lowercase().contains("concurrent") => ErrorKind::NoCapacity,
        _ if code == "sandbox_capacity_unavailable" => ErrorKind::NoCapacity,
        (Some("false"), _) => ErrorKind::Permanent,
        (Some("true"), _) | (_, 429 | 503) => ErrorKind::Retryable,
        _ if code == "idempotency_in_progress" => ErrorKind::Retryable,
        _ if code == "idempotency_outcome_unknown" => ErrorKind::Undetermined,
        // A sandbox that is changing state.
        (_, 409) if code.is_empty() => ErrorKind::Undetermined,
        (_, 500..) => ErrorKind::Undetermined,
        _ => ErrorKind::Permanent,
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(super) fn unanswered(error: reqwest::Error) -> BackendError {
    let message = format!("no answer from E2B: {}", http::root_cause(&error));
    if error.is_connect() {
        BackendError::retryable(message)
    } else {
        BackendError::undetermined(message)
    }
}

pub(super) async fn json<T: DeserializeOwned>(response: Response) -> Result<T> {
    let body = http::body_within(MAX_REPLY, response).await.map_err(unanswered)?;
    let body = body.ok_or_else(|| BackendError::undetermined("E2B's answer is too large"))?;
    serde_json::from_slice(&body).map_err(|cause| {
        BackendError::undetermined(format_args!("E2B's answer makes no sense: {cause}"))
    })
}

/// `None` for a definite "not found".
pub(super) fn found<T>(outcome: Result<T, Fault>) -> Result<Option<T>> {
    match outcome {
        Err(Fault { status: Some(StatusCode::NOT_FOUND), .. }) => Ok(None),
        other => Ok(Some(other?)),
    }
}

impl From<BackendError> for Fault {
    fn from(error: BackendError) -> Self {
        Self { status: None, error }
    }
}

impl From<Fault> for BackendError {
    fn from(fault: Fault) -> Self {
        fault.error
    }
}
