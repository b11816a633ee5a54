//! The part of the OpenAPI document that belongs to no route.

use utoipa::{
    OpenApi,
    openapi::security::{HttpAuthScheme, HttpBuilder, SecurityScheme},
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
