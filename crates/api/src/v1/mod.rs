//! sandgate's own API.

mod backends;
mod exec;
mod files;
mod lifecycle;
mod listing;
mod receipt;
mod snapshots;
mod start;
mod table;
mod usage;
mod view;

use utoipa_axum::{router::OpenApiRouter, routes};

use crate::App;

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(start::start, listing::list, listing::stop_all))
        .routes(routes!(start::start_group))
        .routes(routes!(lifecycle::get, lifecycle::stop))
        .routes(routes!(lifecycle::pause))
        .routes(routes!(lifecycle::resume))
        .routes(routes!(exec::exec))
        .routes(routes!(exec::close_session))
        .routes(routes!(files::read, files::write))
        .routes(routes!(snapshots::take))
        .routes(routes!(snapshots::fork))
        .routes(routes!(snapshots::list))
        .routes(routes!(snapshots::get, snapshots::delete))
        .routes(routes!(backends::list))
        .routes(routes!(usage::cost))
        .routes(routes!(usage::latency))
        .routes(routes!(usage::failures))
        .routes(routes!(receipt::receipt))
}
