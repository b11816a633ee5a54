//! ROCK's envelope: a reply with HTTP status 200, whose JSON body says `Success` or `Failed`.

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
    openapi::{Content, OneOfBuilder, Ref, RefOr, ResponseBuilder, path::Operation},
};
use utoipa_axum::router::OpenApiRouter;

use crate::{
    App,
    error::ApiError,
    extract::header_text,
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
    result: Option<ResultFields>,
}

#[derive(OpenApi)]
#[openapi(components(schemas(Failed)))]
struct ExtraDocs;

/// The fields that ROCK's lifecycle results share. They are null on success.
#[derive(Default, Serialize, ToSchema)]
#[schema(as = rock::Verdict)]
pub(super) struct ResultFields {
    /// 4000 if the request is at fault, otherwise 5000. The SDKs choose their exception from this code.
    code: Option<u16>,
    exit_code: Option<i32>,
    failure_reason: Option<String>,
}

/// How a group of routes reports a Failed envelope.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FailureFormat {
    Plain,
    /// The envelope's result is a [`ResultFields`].
    Coded,
    /// Keeps the error's HTTP status, because the SDKs ignore the envelope of a file read.
    WithStatus,
}

/// A reply without an envelope, as GEM and EnvHub send.
#[derive(Serialize)]
pub(super) struct PlainReply<T> {
    #[serde(flatten)]
    fields: T,
    /// A copy of `fields`, where the newest TypeScript SDK expects them.
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<T>,
}

impl<T: Clone> PlainReply<T> {
    pub(super) fn of(fields: T, request: &HeaderMap) -> Self {
        Self { result: is_typescript(request).then(|| fields.clone()), fields }
    }
}

impl<T: Serialize> IntoResponse for PlainReply<T> {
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

impl FailureFormat {
    /// Makes these routes report errors in this format, and adds the format to their OpenAPI description.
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
        routes.get_openapi_mut().merge(ExtraDocs::openapi());
        routes.route_layer(map_response(move |response| async move { self.rewrite(response) }))
    }

    /// Puts a response that is an [`ApiError`] into ROCK's form.
    pub(super) fn rewrite(self, response: Response) -> Response {
        let Some(error) = response.extensions().get::<ApiError>().cloned() else { return response };
        let (mut parts, _) = response.into_parts();
        // Authentication failures keep their HTTP status, so that proxies and monitors see them.
        if self != Self::WithStatus && !matches!(error.code, "unauthenticated" | "foreign_origin") {
            parts.status = StatusCode::OK;
        }
        parts.headers.remove(header::CONTENT_LENGTH);
        parts.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));

        let callers_fault = error.status.is_client_error()
            && error.status != StatusCode::FAILED_DEPENDENCY
            && !error.retryable();
        let result = (self == Self::Coded).then(|| ResultFields {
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

pub(super) fn operations(routes: &mut OpenApiRouter<App>) -> impl Iterator<Item = &mut Operation> {
    let paths = routes.get_openapi_mut().paths.paths.values_mut();
    paths.flat_map(|path| [&mut path.get, &mut path.post]).flatten()
}

/// Both TypeScript SDKs call through axios.
pub(super) fn is_typescript(headers: &HeaderMap) -> bool {
    header_text(headers, "user-agent").is_some_and(|agent| agent.starts_with("axios/"))
}
