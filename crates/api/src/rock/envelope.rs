//! ROCK's replies: HTTP 200, with the outcome inside.

use axum::{
    http::{HeaderMap, HeaderValue, StatusCode, header},
    middleware::map_response,
    response::{IntoResponse, Response},
};
use heck::ToLowerCamelCase;
use serde::{Serialize, Serializer};
use serde_json::Value;
use utoipa::{
    OpenApi, ToSchema,
    openapi::{Content, OneOfBuilder, Ref, RefOr, ResponseBuilder},
};
use utoipa_axum::router::OpenApiRouter;

use super::{is_typescript, operations};
use crate::{
    App,
    error::ApiError,
    reply::{self, Text},
};

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Envelope)]
pub(super) struct Envelope<T: Serialize> {
    #[schema(pattern = "^Success$")]
    status: &'static str,
    /// Null.
    message: Option<&'static str>,
    /// Null.
    error: Option<&'static str>,
    /// Each key with an underscore is also there in camelCase, which the TypeScript SDK 1.2.1 reads.
    #[serde(serialize_with = "in_both_spellings")]
    result: T,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Failed)]
pub(super) struct Failed {
    #[schema(pattern = "^Failed$")]
    status: &'static str,
    /// The cause for programs, such as `not_found`, `timeout` or `backend_lost`.
    message: &'static str,
    /// The cause for people.
    #[schema(value_type = String)]
    error: Text,
    #[serde(serialize_with = "in_both_spellings")]
    result: Option<Verdict>,
}

#[derive(OpenApi)]
#[openapi(components(schemas(Failed)))]
struct Described;

/// The fields that ROCK's lifecycle results share. They are null on success.
#[derive(Default, Serialize, ToSchema)]
#[schema(as = rock::Verdict)]
pub(super) struct Verdict {
    /// 4000 if the request is at fault, else 5000. The SDKs choose their exception by it.
    code: Option<u16>,
    exit_code: Option<i32>,
    failure_reason: Option<String>,
}

/// The forms of a Failed envelope.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Failure {
    Plain,
    /// With a [`Verdict`] as its result.
    Coded,
    /// Keeps the HTTP status, since the SDKs never look at the envelope of a read.
    WithStatus,
}

/// A reply of GEM or EnvHub, which have no envelope.
#[derive(Serialize)]
pub(super) struct Bare<T> {
    #[serde(flatten)]
    fields: T,
    /// The same again, where the newest TypeScript SDK looks for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<T>,
}

impl<T: Clone> Bare<T> {
    pub(super) fn of(fields: T, request: &HeaderMap) -> Self {
        Self { result: is_typescript(request).then(|| fields.clone()), fields }
    }
}

impl<T: Serialize> IntoResponse for Bare<T> {
    fn into_response(self) -> Response {
        axum::Json(self).into_response()
    }
}

impl<T: Serialize> Envelope<T> {
    pub(super) fn of(result: T) -> Self {
        Self { status: "Success", message: None, error: None, result }
    }
}

impl<T: Serialize> IntoResponse for Envelope<T> {
    fn into_response(self) -> Response {
        reply::json(&self)
    }
}

impl Failure {
    /// Makes these routes fail in this form, and their description say so.
    pub(super) fn apply(self, mut routes: OpenApiRouter<App>) -> OpenApiRouter<App> {
        let failed = Ref::from_schema_name(Failed::name());
        for operation in operations(&mut routes) {
            let responses = &mut operation.responses.responses;
            if self != Self::WithStatus
                && let Some(RefOr::T(ok)) = responses.get_mut("200")
                && let Some(RefOr::T(content)) = ok.content.get_mut("application/json")
                && let Some(success) = content.schema.take()
            {
                content.schema =
                    Some(OneOfBuilder::new().item(success).item(failed.clone()).into());
            }
            let refusal = ResponseBuilder::new().description("Why the call failed");
            let refusal = refusal.content("application/json", Content::new(Some(failed.clone())));
            responses.insert("default".into(), refusal.into());
        }
        routes.get_openapi_mut().merge(Described::openapi());
        routes.route_layer(map_response(move |response| async move { self.rewrite(response) }))
    }

    /// Puts a response that is an [`ApiError`] into ROCK's form.
    pub(super) fn rewrite(self, response: Response) -> Response {
        let Some(error) = response.extensions().get::<ApiError>().cloned() else { return response };
        let (mut parts, _) = response.into_parts();
        // A refused key is for proxies and monitors to see too.
        if self != Self::WithStatus && !matches!(error.code, "unauthenticated" | "foreign_origin") {
            parts.status = StatusCode::OK;
        }
        parts.headers.remove(header::CONTENT_LENGTH);
        parts.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));

        let callers_fault = error.status.is_client_error()
            && error.status != StatusCode::FAILED_DEPENDENCY
            && !error.retryable();
        let result = (self == Self::Coded).then(|| Verdict {
            code: Some(if callers_fault { 4000 } else { 5000 }),
            exit_code: None,
            failure_reason: Some(error.message.clone()),
        });
        let text = Text::new(error.message).followed_by(error.output);
        let failed = Failed { status: "Failed", message: error.code, error: text, result };
        (parts, reply::json(&failed)).into_response()
    }
}

fn in_both_spellings<S: Serializer>(result: &impl Serialize, to: S) -> Result<S::Ok, S::Error> {
    let mut result = serde_json::to_value(result).map_err(serde::ser::Error::custom)?;
    if let Value::Object(fields) = &mut result {
        let snake_case = fields.iter().filter(|(key, _)| key.contains('_'));
        let twins = Vec::from_iter(
            snake_case.map(|(key, value)| (key.to_lower_camel_case(), value.clone())),
        );
        fields.extend(twins);
    }
    result.serialize(to)
}

/// ISO 8601 with an offset: before 3.11, Python cannot read a `Z`.
pub(super) fn time(at: jiff::Timestamp) -> String {
    at.strftime("%Y-%m-%dT%H:%M:%S+00:00").to_string()
}
