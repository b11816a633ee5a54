//! Stopping and deleting.

use axum::extract::State;
use sandgate_control::Error;
use sandgate_model::SandboxId;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::envelope::{Envelope, Verdict};
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::{ApiError, Result},
    extract::Json,
};

#[derive(Clone, Serialize, Deserialize, ToSchema, IntoParams)]
#[schema(as = rock::Named, example = json!({"sandbox_id": "demo"}))]
#[into_params(parameter_in = Query)]
pub(super) struct Named {
    #[param(value_type = String, example = "demo")]
    pub(super) sandbox_id: SandboxId,
}

/// Stop a sandbox
///
/// Its files go too, unless it was started with `auto_delete_seconds`. One that is unknown or has
/// stopped is no error.
#[utoipa::path(
    post, path = "/stop", request_body = Named,
    responses((status = OK, description = "It has stopped", body = Envelope<String>)),
)]
pub(super) async fn stop(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Json(Named { sandbox_id }): Json<Named>,
) -> Result<Envelope<String>> {
    unless_unknown(app.control.stops.stop(&caller, &sandbox_id).await)?;
    Ok(Envelope::of(format!("{sandbox_id} stopped")))
}

/// Delete a stopped sandbox
///
/// Removes the files that were kept for a restart. Its record and its cost stay.
#[utoipa::path(
    post, path = "/delete", request_body = Named,
    responses((status = OK, description = "It is gone, or it still runs", body = Envelope<String>)),
)]
pub(super) async fn delete(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Json(Named { sandbox_id }): Json<Named>,
) -> Result<Envelope<String>> {
    unless_unknown(app.control.stops.discard(&caller, &sandbox_id).await)?;
    Ok(Envelope::of(format!("{sandbox_id} deleted")))
}

/// Archive a sandbox
///
/// Always refused, as ROCK does by default. A snapshot does the same job.
#[utoipa::path(
    post, path = "/sandboxes/{id}/archive", params(SandboxPath),
    responses((status = OK, description = "The refusal", body = Envelope<Verdict>)),
)]
pub(super) async fn archive(_: Authorized) -> ApiError {
    let cause = "not supported; use `auto_delete_seconds`, or POST /v1/sandboxes/{id}/snapshots";
    ApiError::invalid("archive", cause)
}

fn unless_unknown<T>(outcome: sandgate_control::Result<T>) -> Result<()> {
    match outcome {
        Ok(_) | Err(Error::NotFound { .. }) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
