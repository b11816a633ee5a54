//! Listing sandboxes. E2B returns the next page's token in a header.

use axum::{
    extract::State,
    response::{AppendHeaders, IntoResponse, Response},
};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use sandgate_control::{Cursor, Filter, Page};
use sandgate_model::{Labels, State as Phase, Tags};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use super::{errors::Failure, view::Listed};
use crate::{
    App,
    auth::Authorized,
    error::{ApiError, Result},
    extract::{Json, Query},
    paging::Limit,
};

const MAX_LIMIT: u32 = 100;

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub(super) struct Listing {
    /// `name=value&other=value`, all of which must match.
    metadata: Option<String>,
    /// `running`, `paused`, or both with a comma between them, which is the default.
    state: Option<String>,
    template: Option<String>,
    #[param(value_type = Option<String>, format = DateTime)]
    started_after: Option<Timestamp>,
    /// `desc`, which is newest first and the default, or `asc`.
    order: Option<String>,
    #[param(minimum = 1, maximum = 100)]
    limit: Option<u32>,
    /// From the last page's `X-Next-Token` header.
    #[param(value_type = Option<String>)]
    next_token: Option<Cursor>,
}

/// List sandboxes
///
/// Lists running and paused sandboxes, whichever API started them. The `X-Next-Token` header is
/// present if there are more pages.
#[utoipa::path(
    get, path = "/v2/sandboxes", tag = "E2B", operation_id = "e2b_list", params(Listing),
    responses((status = OK, description = "One page", body = Vec<Listed>), Failure),
)]
pub(super) async fn list(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Query(listing): Query<Listing>,
) -> Result<Response> {
    let states = listing.state.as_deref().unwrap_or("running,paused").split(',');
    let states = states.map(|state| match state.trim().parse() {
        Ok(state @ (Phase::Running | Phase::Paused)) => Ok(state),
        _ => Err(ApiError::invalid("state", "expected `running` or `paused`")),
    });
    let filter = Filter {
        states: states.collect::<Result<_>>()?,
        image: listing.template,
        tags: Tags {
            labels: labels(listing.metadata.as_deref().unwrap_or_default())?,
            ..Tags::default()
        },
        created_since: listing.started_after,
        oldest_first: match listing.order.as_deref() {
            Some("asc") => true,
            Some("desc") | None => false,
            Some(_) => return Err(ApiError::invalid("order", "expected `asc` or `desc`")),
        },
        ..Filter::default()
    };
    let limit = limit(listing.limit)?;
    let wanted = Page { after: listing.next_token, skip: 0, limit: limit.to_fetch() };
    let found = app.control.records.list(&caller, filter, &wanted).await?;
    let token = |last: &_| Cursor::from(last).to_string();
    Ok(page(found, limit, token, |sandbox| Listed::new(&app, sandbox)))
}

pub(super) fn limit(asked: Option<u32>) -> Result<Limit> {
    Limit::new(asked.unwrap_or(MAX_LIMIT), MAX_LIMIT)
}

/// Responds with the first `limit` entries of `found`, and with a next-page token if there are more.
pub(super) fn page<T, View: Serialize>(
    mut found: Vec<T>,
    limit: Limit,
    token: impl Fn(&T) -> String,
    view: impl Fn(T) -> View,
) -> Response {
    let next = limit.truncate(&mut found).map(|last| ("x-next-token", token(last)));
    (AppendHeaders(next), Json(Vec::from_iter(found.into_iter().map(view)))).into_response()
}

/// Parses the `metadata` filter. The SDKs percent-encode each name and value twice, on top of the
/// query string's own encoding.
fn labels(metadata: &str) -> Result<Labels> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = metadata.split('&').filter(|pair| !pair.is_empty()).map(|pair| {
        let (name, value) = pair.split_once('=')?;
        Some((decode(&decode(name)), decode(&decode(value))))
    });
    pairs
        .collect::<Option<_>>()
        .ok_or_else(|| ApiError::invalid("metadata", "expected `name=value` pairs"))
}
