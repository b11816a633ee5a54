//! Many sandboxes, chosen by a filter.

use axum::extract::State;
use sandgate_control::{Cursor, Filter, Page};
use sandgate_model::Tags;
use serde::Deserialize;
use utoipa::IntoParams;

use super::view::Sandboxes;
use crate::{
    App,
    auth::Authorized,
    error::{ApiError, Problem, Result},
    extract::{Json, Query},
    paging::Limit,
};

const DEFAULT_PAGE: u32 = 100;
const MAX_PAGE: u32 = 1000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Listing {
    /// One state, or several with commas between them.
    #[param(example = "running")]
    state: Option<String>,
    backend: Option<String>,
    image: Option<String>,
    /// The name of the key that started them. For admins.
    key: Option<String>,
    user: Option<String>,
    experiment: Option<String>,
    /// A label that must match, as `name=value`.
    label: Option<String>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    limit: Option<u32>,
    /// The `next_cursor` of the page before.
    #[param(value_type = Option<String>)]
    cursor: Option<Cursor>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Selection {
    #[param(example = "demo")]
    experiment: Option<String>,
    /// A label that must match, as `name=value`.
    label: Option<String>,
}

/// List sandboxes
///
/// Lists newest first, including ended sandboxes unless `state` excludes them. Does not reset idle timers.
#[utoipa::path(
    get, path = "/v1/sandboxes", tag = "Sandboxes", operation_id = "list_sandboxes", params(Listing),
    responses((status = OK, description = "One page", body = Sandboxes), Problem),
)]
pub(super) async fn list(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Query(listing): Query<Listing>,
) -> Result<Json<Sandboxes>> {
    let limit = Limit::new(listing.limit.unwrap_or(DEFAULT_PAGE), MAX_PAGE)?;
    let states = listing.state.iter().flat_map(|states| states.split(',')).map(|state| {
        state
            .trim()
            .parse()
            .map_err(|_| ApiError::invalid("state", format!("there is no state `{state}`")))
    });
    let filter = Filter {
        states: states.collect::<Result<_>>()?,
        owner: listing.key,
        backend: listing.backend,
        image: listing.image,
        tags: Tags { user: listing.user, ..tags(listing.experiment, listing.label)? },
        ..Filter::default()
    };
    let page = Page { after: listing.cursor, skip: 0, limit: limit.to_fetch() };
    let mut found = app.control.records.list(&caller, filter, &page).await?;
    let next_cursor = limit.truncate(&mut found).map(|last| Cursor::from(last).to_string());
    let mut page = Sandboxes::from(found);
    page.next_cursor = next_cursor;
    Ok(Json(page))
}

/// Stop many sandboxes
///
/// Stops every sandbox with this experiment or label. If both are given, both must match.
#[utoipa::path(
    delete, path = "/v1/sandboxes", tag = "Sandboxes", params(Selection),
    responses((status = OK, description = "The stopped sandboxes", body = Sandboxes), Problem),
)]
pub(super) async fn stop_all(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Query(selection): Query<Selection>,
) -> Result<Json<Sandboxes>> {
    let tags = tags(selection.experiment, selection.label)?;
    if tags == Tags::default() {
        return Err(ApiError::invalid(
            "experiment",
            "give it or `label`, to say which sandboxes to stop",
        ));
    }
    Ok(Json(
        app.control.stops.stop_all(&caller, Filter { tags, ..Filter::default() }).await?.into(),
    ))
}

fn tags(experiment: Option<String>, label: Option<String>) -> Result<Tags> {
    let labels = label.iter().map(|label| match label.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Err(ApiError::invalid("label", "expected `name=value`")),
    });
    Ok(Tags { experiment, labels: labels.collect::<Result<_>>()?, ..Tags::default() })
}
