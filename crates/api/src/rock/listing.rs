//! Listing pending and running sandboxes. These calls do not reset a sandbox's idle timer.

use std::num::NonZeroU32;

use axum::extract::State as AppState;
use sandgate_control::{Filter, Page};
use sandgate_model::{SandboxId, State, Tags};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    envelope::{Envelope, ResultFields},
    status::{RockState, Status},
};
use crate::{
    App,
    auth::Authorized,
    error::{ApiError, Result},
    extract::{Json, Query},
};

const MAX_STATUSES: u32 = 2000;
const ACTIVE: [State; 3] = [State::Queued, State::Starting, State::Running];

/// Unknown parameters are rejected, because ignoring a filter would list too many sandboxes.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListQuery {
    /// The page number, starting at 1.
    #[param(value_type = Option<u32>)]
    page: Option<NonZeroU32>,
    /// 500 by default, 2000 at most.
    #[param(value_type = Option<u32>)]
    page_size: Option<NonZeroU32>,
    user_id: Option<String>,
    experiment_id: Option<String>,
    namespace: Option<String>,
    image: Option<String>,
    /// A backend's name.
    #[serde(alias = "cluster_name")]
    host_name: Option<String>,
    #[param(value_type = Option<String>)]
    sandbox_id: Option<SandboxId>,
    #[param(inline)]
    state: Option<RockState>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Listing)]
pub(super) struct Listing {
    #[serde(flatten)]
    verdict: ResultFields,
    items: Vec<Status>,
    total: u64,
    has_more: bool,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Batch, example = json!({"sandbox_ids": ["demo"]}))]
pub(super) struct Batch {
    /// 2000 at most.
    sandbox_ids: Vec<SandboxId>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Statuses)]
pub(super) struct Statuses {
    #[serde(flatten)]
    verdict: ResultFields,
    statuses: Vec<Status>,
}

/// List sandboxes
///
/// Lists the pending and running sandboxes that match every filter, newest first.
#[utoipa::path(
    get, path = "/sandboxes", params(ListQuery),
    responses((status = OK, description = "One page", body = Envelope<Listing>)),
)]
pub(super) async fn list(
    AppState(app): AppState<App>,
    Authorized(caller): Authorized,
    Query(query): Query<ListQuery>,
) -> Result<Envelope<Listing>> {
    let limit = query.page_size.map_or(500, NonZeroU32::get);
    if limit > MAX_STATUSES {
        return Err(ApiError::invalid("page_size", format_args!("at most {MAX_STATUSES}")));
    }
    let skip = query.page.map_or(0, |page| (page.get() - 1).saturating_mul(limit));
    let wanted = |state: &State| query.state.is_none_or(|wanted| wanted == (*state).into());
    let states = Vec::from_iter(ACTIVE.into_iter().filter(wanted));
    if states.is_empty() {
        return Err(ApiError::invalid(
            "state",
            "`pending` or `running`; /v1/sandboxes has the rest",
        ));
    }
    let (user, experiment, namespace) = (query.user_id, query.experiment_id, query.namespace);
    let filter = Filter {
        ids: query.sandbox_id.map(|id| vec![id]),
        states,
        backend: query.host_name,
        image: query.image,
        tags: Tags { user, experiment, namespace, ..Tags::default() },
        ..Filter::default()
    };
    let found = app
        .control
        .records
        .list(&caller, filter.clone(), &Page { after: None, skip, limit })
        .await?;
    let total = app.control.records.count(&caller, filter).await?;
    Ok(Envelope::of(Listing {
        verdict: ResultFields::default(),
        items: found.into_iter().map(Status::of).collect(),
        total,
        has_more: u64::from(skip) + u64::from(limit) < total,
    }))
}

/// Get the status of several sandboxes
///
/// Statuses are in the order of the request. Unknown and stopped sandboxes are left out.
#[utoipa::path(
    post, path = "/sandboxes/batch", request_body = Batch,
    responses((status = OK, description = "Their statuses", body = Envelope<Statuses>)),
)]
pub(super) async fn batch(
    AppState(app): AppState<App>,
    Authorized(caller): Authorized,
    Json(Batch { sandbox_ids }): Json<Batch>,
) -> Result<Envelope<Statuses>> {
    if sandbox_ids.len() > MAX_STATUSES as usize {
        return Err(ApiError::invalid("sandbox_ids", format_args!("at most {MAX_STATUSES}")));
    }
    let filter =
        Filter { ids: Some(sandbox_ids.clone()), states: ACTIVE.into(), ..Filter::default() };
    let mut found = app.control.records.list(&caller, filter, &Page::ALL).await?;
    found.sort_by_cached_key(|sandbox| sandbox_ids.iter().position(|id| *id == sandbox.id));
    let statuses = found.into_iter().map(Status::of).collect();
    Ok(Envelope::of(Statuses { verdict: ResultFields::default(), statuses }))
}
