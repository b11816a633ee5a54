//! Probes, which need no key.

use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    App,
    error::{Problem, Result},
    extract::Json,
};

#[derive(Serialize, ToSchema)]
struct Health {
    #[schema(example = "ok")]
    status: &'static str,
}

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(health)).routes(routes!(ready))
}

/// Is it alive?
///
/// Answers as long as the process serves requests, even while the database is away.
#[utoipa::path(get, path = "/health", tag = "Probes", security(()), responses((status = OK, description = "It is", body = Health)))]
async fn health() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Can it start sandboxes?
///
/// Fails while the database does not answer. Running sandboxes are served even then.
#[utoipa::path(get, path = "/ready", tag = "Probes", security(()), responses((status = OK, description = "It can", body = Health), Problem))]
async fn ready(State(app): State<App>) -> Result<Json<Health>> {
    app.control.ready().await?;
    Ok(health().await)
}
