//! The HTTP dialects: `/v1`, ROCK's API and E2B's API. They only translate requests and replies,
//! and `sandgate_control` makes the decisions.
//!
//! A route and its OpenAPI description come from one registration. Every failure is an
//! [`error::ApiError`], which each dialect renders in its own form.

mod auth;
mod dashboard;
mod download;
mod e2b;
mod error;
mod extract;
mod form;
mod limits;
mod openapi;
mod paging;
mod probes;
mod proxy;
mod reply;
mod rock;
mod server;
mod stray_slashes;
mod text;
mod trace;
mod v1;

use std::sync::Arc;

use axum::{Router, body::Bytes, extract::FromRef, http::header::CONTENT_TYPE, routing::get};
pub use e2b::{Config as E2bConfig, Signers};
pub use limits::Limits;
pub use rock::RockConfig;
use sandgate_control::Control;
use sandgate_model::ByteSize;
use sandgate_store::Store;
pub use server::{Server, Tls, TlsError};
use utoipa_axum::router::OpenApiRouter;
use utoipa_swagger_ui::SwaggerUi;

/// The CPUs and memory that SDKs ask for when their user names no size.
pub const SDK_DEFAULT_SIZES: [(f64, ByteSize); 1] = [rock::DEFAULT_SIZE];

#[derive(Clone, FromRef)]
pub struct App {
    pub control: Arc<Control>,
    /// Used only by the readiness probe and by queries that a single dialect needs.
    pub store: Store,
    pub rock: Arc<RockConfig>,
    pub e2b: E2bConfig,
    pub signers: Arc<Signers>,
}

pub fn router(app: App) -> Router {
    let (router, spec) = routes().split_for_parts();
    // Serialised, the document takes a fraction of the memory.
    let spec = Bytes::from(serde_json::to_vec(&{ spec }).expect("the document is plain data"));
    // By default the page would send the spec's address to Swagger's validator.
    let offline = utoipa_swagger_ui::Config::from("/openapi.json").validator_url("none");
    let router = router
        .route("/openapi.json", get(([(CONTENT_TYPE, "application/json")], spec)))
        .merge(SwaggerUi::new("/docs").config(offline))
        .method_not_allowed_fallback(error::no_such_method);
    stray_slashes::retry_trimmed(router, app.clone())
        .layer(axum::middleware::from_fn_with_state(app.clone(), e2b::intercept))
        .layer(axum::middleware::from_fn(trace::trace))
        .with_state(app)
}

pub fn spec() -> utoipa::openapi::OpenApi {
    routes().into_openapi()
}

fn routes() -> OpenApiRouter<App> {
    let mut routes = OpenApiRouter::with_openapi(openapi::preamble())
        .merge(v1::routes())
        .merge(rock::routes())
        .merge(e2b::routes())
        .merge(probes::routes())
        .merge(dashboard::routes());
    openapi::mark_optional_bodies(routes.get_openapi_mut());
    routes
}
