//! Health checks and metrics.

use axum::{extract::State, http::header, response::IntoResponse};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    App,
    auth::Authorized,
    error::{Problem, Result},
    extract::Json,
};

#[derive(Serialize, ToSchema)]
struct Health {
    #[schema(example = "ok")]
    status: &'static str,
}

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(health)).routes(routes!(ready)).routes(routes!(metrics))
}

/// Check liveness
///
/// Succeeds as long as the process serves requests, even while the database is unavailable.
#[utoipa::path(get, path = "/health", tag = "Probes", security(()), responses((status = OK, description = "The gateway is alive", body = Health)))]
async fn health() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Check readiness
///
/// Fails while the database is unavailable, because no sandbox can then be started. Running
/// sandboxes are still served.
#[utoipa::path(get, path = "/ready", tag = "Probes", security(()), responses((status = OK, description = "The gateway can start sandboxes", body = Health), Problem))]
async fn ready(State(app): State<App>) -> Result<Json<Health>> {
    app.store.ping().await.map_err(sandgate_control::Error::from)?;
    Ok(health().await)
}

/// Metrics for Prometheus
///
/// Calls by backend, operation and outcome, their durations, and sandboxes by state. It needs an admin key.
#[utoipa::path(
    get, path = "/metrics", tag = "Probes",
    responses((status = OK, description = "The metrics", body = String, content_type = "application/openmetrics-text"), Problem),
)]
async fn metrics(
    State(app): State<App>,
    Authorized(caller): Authorized,
) -> Result<impl IntoResponse> {
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, content_type)], app.control.metrics.render(&caller).await?))
}
