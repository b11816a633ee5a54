//! Where a start would go.

use std::time::Duration;

use axum::{extract::State, http::HeaderMap};
use sandgate_model::{Money, Step};
use serde::Serialize;
use utoipa::ToSchema;

use super::start::Start;
use crate::{
    App,
    auth::Authorized,
    error::{Problem, Result},
    extract::Json,
};

#[derive(Serialize, ToSchema)]
pub(super) struct DryRun {
    /// Null if the start would be queued.
    backend: Option<String>,
    /// Why the start would be queued.
    queued_because: Option<String>,
    route: Vec<Step>,
    usd_per_hour: Money,
    /// What the start would reserve from each of its budgets: the cost of running until its idle timeout.
    reserves_usd: Money,
}

/// Explain a placement
///
/// Takes the same body as a start, and says which backend would be chosen now and why. Fails if the
/// start would be refused. Nothing is started or recorded.
#[utoipa::path(
    post, path = "/v1/placements", tag = "Backends", request_body = Start,
    responses((status = OK, description = "What would happen", body = DryRun), Problem),
)]
pub(super) async fn dry_run(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(start): Json<Start>,
) -> Result<Json<DryRun>> {
    let sandbox = app.control.starts.dry_run(&caller, start.into_request(&headers)?).await?;
    let (rate, window) = (sandbox.meter.rate, sandbox.window(sandbox.created_at, Duration::ZERO));
    Ok(Json(DryRun {
        backend: sandbox.placement.waits_for.is_empty().then_some(sandbox.placement.backend),
        queued_because: sandbox.detail,
        route: sandbox.placement.route,
        usd_per_hour: rate.per_hour,
        reserves_usd: rate.cost(window),
    }))
}
