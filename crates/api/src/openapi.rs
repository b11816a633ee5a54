//! The part of the OpenAPI document that belongs to no route.

use utoipa::{
    OpenApi,
    openapi::{
        Ref, RefOr, Required, Schema,
        security::{HttpAuthScheme, HttpBuilder, SecurityScheme},
    },
};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "sandgate",
        description = "One gateway in front of every sandbox. Start one with `POST /v1/sandboxes`, and put \
                       the `id` that it returns into the other examples."
    ),
    security((), ("key" = [])),
    components(schemas(crate::error::Problem)),
)]
struct Preamble;

pub(crate) fn preamble() -> utoipa::openapi::OpenApi {
    let mut spec = Preamble::openapi();
    let key = HttpBuilder::new().scheme(HttpAuthScheme::Bearer).description(Some(
        "From `sandgate keys create`. A gateway on loopback needs none until one is made.",
    ));
    spec.components
        .get_or_insert_default()
        .add_security_scheme("key", SecurityScheme::Http(key.build()));
    spec
}

/// Marks a request body as optional if it has no required field, since an empty body means `{}`.
pub(crate) fn mark_optional_bodies(spec: &mut utoipa::openapi::OpenApi) {
    let schemas = spec.components.iter().flat_map(|components| &components.schemas);
    let optional = Vec::from_iter(schemas.filter_map(|(name, schema)| match schema {
        RefOr::T(Schema::Object(object)) if object.required.is_empty() => {
            Some(Ref::from_schema_name(name))
        }
        _ => None,
    }));
    let operations = spec.paths.paths.values_mut().flat_map(|path| [&mut path.post, &mut path.put]);
    for operation in operations.flatten() {
        if let Some(RefOr::T(body)) = &mut operation.request_body
            && let Some(RefOr::T(json)) = body.content.get("application/json")
            && matches!(&json.schema, Some(RefOr::Ref(named)) if optional.contains(named))
        {
            body.required = Some(Required::False);
        }
    }
}
