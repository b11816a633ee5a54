//! Maps errors to HTTP statuses, and renders them in `/v1`'s format (RFC 9457).

use axum::{
    extract::OriginalUri,
    http::{HeaderValue, Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use sandgate_control::{Error, ErrorKind};
use sandgate_link::RefusalKind;
use sandgate_model::State;
use serde::Serialize;
use utoipa::{IntoResponses, ToSchema};

use crate::reply::Text;

pub(crate) type Result<T> = std::result::Result<T, ApiError>;

/// A failed request. The response also carries the error as an extension, so that a dialect's
/// middleware can render it in another format.
#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub(crate) status: StatusCode,
    pub(crate) code: &'static str,
    pub(crate) message: String,
    /// The output of a failed command. Only the ROCK dialect reports a failed command as an error.
    pub(crate) output: Text,
}

#[derive(Serialize, ToSchema, IntoResponses)]
#[response(
    status = "default",
    description = "Why the call failed",
    content_type = "application/problem+json"
)]
pub(crate) struct Problem {
    title: &'static str,
    status: u16,
    /// The cause, for people.
    detail: String,
    /// The cause, for programs, such as `not_found`, `backend_lost` or `outcome_unknown`.
    code: &'static str,
    /// The call had no effect, and may work if it is sent again.
    retryable: bool,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string(), output: Text::default() }
    }

    pub(crate) fn invalid(field: &str, cause: impl std::fmt::Display) -> Self {
        Error::invalid(field, cause).into()
    }

    pub(crate) fn retryable(&self) -> bool {
        matches!(self.status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        if matches!(error, Error::Store(_) | Error::Task(_)) {
            // The caller is not told the details, which may name hosts and users.
            tracing::error!(?error);
        }
        Self::new(status_of(&error), error.code(), error)
    }
}

fn status_of(error: &Error) -> StatusCode {
    match error {
        Error::Invalid(_) | Error::Unsupported { .. } | Error::BuildFailed(_) => {
            StatusCode::UNPROCESSABLE_ENTITY
        }
        Error::Upload(_) => StatusCode::BAD_REQUEST,
        Error::KeyMissing | Error::KeyUnknown => StatusCode::UNAUTHORIZED,
        Error::OverBudget(_) => StatusCode::PAYMENT_REQUIRED,
        Error::QueueFull(_) => StatusCode::TOO_MANY_REQUESTS,
        Error::AdminOnly => StatusCode::FORBIDDEN,
        Error::NotFound { .. } => StatusCode::NOT_FOUND,
        Error::WrongState { state: State::Failed, .. } => StatusCode::FAILED_DEPENDENCY,
        Error::WrongState { .. } | Error::Conflict(_) | Error::OverQuota(_) => StatusCode::CONFLICT,
        Error::Elsewhere(_) | Error::Inherited => StatusCode::MISDIRECTED_REQUEST,
        Error::Backend(error) if error.kind == ErrorKind::Permanent => {
            StatusCode::UNPROCESSABLE_ENTITY
        }
        Error::Backend(_) | Error::Unreachable(_) | Error::Store(_) => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        Error::OutcomeUnknown(_) | Error::BadReply(_) => StatusCode::BAD_GATEWAY,
        Error::Task(_) => StatusCode::INTERNAL_SERVER_ERROR,
        Error::Refused(refusal) => match refusal.kind {
            RefusalKind::NotFound => StatusCode::NOT_FOUND,
            RefusalKind::AlreadyExists | RefusalKind::Conflict | RefusalKind::Exhausted => {
                StatusCode::CONFLICT
            }
            RefusalKind::Invalid => StatusCode::UNPROCESSABLE_ENTITY,
            RefusalKind::PermissionDenied => StatusCode::FORBIDDEN,
            RefusalKind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            RefusalKind::LimitReached => StatusCode::TOO_MANY_REQUESTS,
            RefusalKind::MachineShortage | RefusalKind::OutcomeUnknown | RefusalKind::Internal => {
                StatusCode::BAD_GATEWAY
            }
        },
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let problem = Problem {
            title: self.status.canonical_reason().unwrap_or_default(),
            status: self.status.as_u16(),
            detail: self.message.clone(),
            code: self.code,
            retryable: self.retryable(),
        };
        let content_type = [(header::CONTENT_TYPE, "application/problem+json")];
        let mut response = (self.status, content_type, axum::Json(problem)).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response.extensions_mut().insert(self);
        response
    }
}

pub(crate) async fn no_such_route(OriginalUri(uri): OriginalUri) -> ApiError {
    let message = format!("there is no route {}; /docs lists them", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, "no_such_route", message)
}

pub(crate) async fn no_such_method(method: Method, OriginalUri(uri): OriginalUri) -> ApiError {
    let message = format!("{} does not take {method}; /docs lists what it takes", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "no_such_route", message)
}
