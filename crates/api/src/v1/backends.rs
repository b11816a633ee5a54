//! What each backend can do.

use axum::extract::State;
use sandgate_control::ConfiguredBackend;
use sandgate_model::{Keeps, Price};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{App, auth::Authorized, error::Problem, extract::Json};

#[derive(Serialize, ToSchema)]
pub(super) struct Backends {
    backends: Vec<Backend>,
}

#[derive(Serialize, ToSchema)]
struct Backend {
    name: String,
    kind: &'static str,
    /// Dollars an hour.
    price: Price,
    /// The cap on sandboxes across all replicas. Null if there is none.
    max_sandboxes: Option<u32>,
    /// Set while this replica avoids the backend after failures, and gives the reason.
    resting: Option<String>,
    /// A moving average of this replica's recent cold starts.
    start_ms: Option<u64>,
    /// What a pause keeps. Null if the backend cannot pause.
    pause: Option<Keeps>,
    /// What a snapshot or a fork keeps. Null if the backend supports neither.
    snapshot: Option<Keeps>,
    /// What ROCK's `restart` keeps. Null if the backend cannot restart.
    restart: Option<Keeps>,
    /// Whether the backend can push a sandbox to a registry.
    commit: bool,
    /// Whether the backend can build a Dockerfile.
    build: bool,
    /// The features that this backend's sandboxes lack, and how to enable each.
    limitations: Vec<String>,
}

/// List backends
///
/// Lists each backend's prices, the optional operations that it supports, and what those operations keep.
#[utoipa::path(
    get, path = "/v1/backends", tag = "Backends", operation_id = "list_backends",
    responses((status = OK, description = "In the order in which they are tried", body = Backends), Problem),
)]
pub(super) async fn list(State(app): State<App>, _: Authorized) -> Json<Backends> {
    Json(Backends {
        backends: app
            .control
            .backends
            .all()
            .iter()
            .map(|backend| Backend::from(&**backend))
            .collect(),
    })
}

impl From<&ConfiguredBackend> for Backend {
    fn from(backend: &ConfiguredBackend) -> Self {
        Self {
            name: backend.name.clone(),
            kind: backend.kind,
            price: backend.price,
            max_sandboxes: backend.max_sandboxes,
            resting: backend.resting(),
            start_ms: backend.start_time().map(|time| time.as_millis() as u64),
            pause: backend.capabilities.pause,
            snapshot: backend.capabilities.snapshot,
            restart: backend.capabilities.halt,
            commit: backend.capabilities.commit,
            build: backend.capabilities.build,
            limitations: backend.limitations(),
        }
    }
}
