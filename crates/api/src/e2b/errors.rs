//! Failures in the forms that E2B's SDKs turn into their own exceptions.

use axum::{
    extract::Request,
    http::{HeaderValue, StatusCode},
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::{IntoResponses, ToSchema};

use crate::{error::ApiError, extract::Json};

#[derive(Serialize, ToSchema, IntoResponses)]
#[response(status = "default", description = "Why the call failed")]
#[schema(as = e2b::Error)]
pub(super) struct Failure {
    /// The HTTP status.
    code: u16,
    message: String,
    /// The same as `code` in `/v1` errors.
    error_code: &'static str,
}

/// The error for an E2B feature that this gateway lacks.
pub(super) fn unsupported(what: impl std::fmt::Display) -> ApiError {
    let message = format!("this gateway does not support {what}");
    ApiError::new(StatusCode::BAD_REQUEST, "unsupported", message)
}

/// Middleware that turns `no_such_route` under E2B's paths into a 501 that the SDKs can read. A 404
/// would look like a missing sandbox or template.
pub(super) async fn reject_unsupported(request: Request, next: Next) -> Response {
    const RESOURCES: [&str; 5] = ["sandboxes", "templates", "snapshots", "volumes", "secrets"];
    let resource = request.uri().path().split('/').find(|part| !["", "v2", "v3"].contains(part));
    if !resource.is_some_and(|resource| RESOURCES.contains(&resource)) {
        return next.run(request).await;
    }
    let route = match request.uri().path() {
        path if resource == Some("templates") && path.contains("/files/") => {
            "the build step COPY; put it in the image".into()
        }
        path => format!("{} {path}", request.method()),
    };
    let response = next.run(request).await;
    if response.extensions().get::<ApiError>().is_none_or(|error| error.code != "no_such_route") {
        return response;
    }
    render(response, |_| {
        platform(&ApiError { status: StatusCode::NOT_IMPLEMENTED, ..unsupported(route) })
    })
}

/// If the response is an error, renders it again with `form`.
pub(super) fn render(mut response: Response, form: impl FnOnce(&ApiError) -> Response) -> Response {
    let Some(error) = response.extensions_mut().remove::<ApiError>() else { return response };
    let mut rendered = form(&error);
    rendered.extensions_mut().insert(error);
    rendered
}

/// The error format of E2B's platform API, in which a sandbox that has ended is not found.
pub(super) fn platform(error: &ApiError) -> Response {
    let status = match error.status {
        _ if error.code == "start_failed" => StatusCode::INTERNAL_SERVER_ERROR,
        _ if has_ended(error) => StatusCode::NOT_FOUND,
        StatusCode::UNPROCESSABLE_ENTITY => StatusCode::BAD_REQUEST,
        status => status,
    };
    let mut response = failure(status, error.code, error.message.clone());
    if !error.retryable() {
        // Without this header the SDKs would retry a start whose outcome is unknown.
        response.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
    }
    response
}

/// The error format of envd's non-RPC routes and of the port proxy.
pub(super) fn sandbox(error: &ApiError) -> Response {
    match (not_running(error), error.status) {
        (Some(message), _) => failure(StatusCode::BAD_GATEWAY, error.code, message),
        (None, StatusCode::UNPROCESSABLE_ENTITY) => {
            failure(StatusCode::BAD_REQUEST, error.code, error.message.clone())
        }
        (None, status) => failure(status, error.code, error.message.clone()),
    }
}

/// The message for a sandbox that is not running. The SDKs look for the words `was not found`.
pub(super) fn not_running(error: &ApiError) -> Option<String> {
    let not_running = has_ended(error) || matches!(error.code, "not_found" | "sandbox_paused");
    not_running.then(|| format!("The sandbox was not found: {}", error.message))
}

fn has_ended(error: &ApiError) -> bool {
    error.code == "sandbox_stopped" || error.status == StatusCode::FAILED_DEPENDENCY
}

fn failure(status: StatusCode, error_code: &'static str, message: String) -> Response {
    (status, Json(Failure { code: status.as_u16(), message, error_code })).into_response()
}
