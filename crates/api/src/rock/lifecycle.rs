//! Stopping and deleting.

use axum::extract::State;
use sandgate_control::Error;
use sandgate_model::SandboxId;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::envelope::{Envelope, ResultFields};
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::{ApiError, Result},
    extract::Json,
};

#[derive(Clone, Serialize, Deserialize, ToSchema, IntoParams)]
#[schema(as = rock::Named, example = json!({"sandbox_id": "demo"}))]
#[into_params(parameter_in = Query)]
pub(super) struct SandboxRef {
    #[param(value_type = String, example = "demo")]
    pub(super) sandbox_id: SandboxId,
}

/// Stop a sandbox
///
/// Also removes the sandbox's files, unless it was started with `auto_delete_seconds`. An unknown
/// or already stopped sandbox is not an error.
#[utoipa::path(
    post, path = "/stop", request_body = SandboxRef,
    responses((status = OK, description = "The sandbox has stopped", body = Envelope<String>)),
)]
pub(super) async fn stop(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Json(SandboxRef { sandbox_id }): Json<SandboxRef>,
) -> Result<Envelope<String>> {
    ignore_not_found(app.control.stops.stop(&caller, &sandbox_id).await)?;
    Ok(Envelope::of(format!("{sandbox_id} stopped")))
}

/// Delete a stopped sandbox
///
/// Removes the files that were kept for a restart. Its record and its cost stay.
#[utoipa::path(
    post, path = "/delete", request_body = SandboxRef,
    responses((status = OK, description = "Success, or a Failed envelope if the sandbox is still running", body = Envelope<String>)),
)]
pub(super) async fn delete(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Json(SandboxRef { sandbox_id }): Json<SandboxRef>,
) -> Result<Envelope<String>> {
    ignore_not_found(app.control.stops.discard(&caller, &sandbox_id).await)?;
    Ok(Envelope::of(format!("{sandbox_id} deleted")))
}

/// Archive a sandbox
///
/// Always fails, as it does on ROCK by default. Take a snapshot instead.
#[utoipa::path(
    post, path = "/sandboxes/{id}/archive", params(SandboxPath),
    responses((status = OK, description = "The refusal", body = Envelope<ResultFields>)),
)]
pub(super) async fn archive(_: Authorized) -> ApiError {
    let cause = "not supported; use `auto_delete_seconds`, or POST /v1/sandboxes/{id}/snapshots";
    ApiError::invalid("archive", cause)
}

fn ignore_not_found<T>(outcome: sandgate_control::Result<T>) -> Result<()> {
    match outcome {
        Ok(_) | Err(Error::NotFound { .. }) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
