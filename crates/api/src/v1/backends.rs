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
    /// Across all replicas. Null if nothing limits it.
    max_sandboxes: Option<u32>,
    /// Why this replica sends starts elsewhere for now, if it does.
    resting: Option<String>,
    /// A moving average of this replica's recent cold starts.
    start_ms: Option<u64>,
    /// What a pause keeps. Null if it cannot pause.
    pause: Option<Keeps>,
    /// What a snapshot or a fork keeps. Null if it can do neither.
    snapshot: Option<Keeps>,
    /// What ROCK's `restart` finds again. Null if it cannot restart.
    restart: Option<Keeps>,
    /// Whether it can push a sandbox to a registry.
    commit: bool,
    /// What its sandboxes must do without, each with its remedy.
    limitations: Vec<String>,
}

/// List backends
///
/// Each with its prices, the optional operations that it has, and what each of those keeps.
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
            limitations: backend.capabilities.limitations.clone(),
        }
    }
}
