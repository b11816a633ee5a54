//! sandgate's own API.

mod backends;
mod budgets;
mod builds;
mod events;
mod exec;
mod files;
mod folders;
mod images;
mod lifecycle;
mod listing;
mod output;
mod placement;
mod ports;
mod processes;
mod receipt;
mod snapshots;
mod splitter;
mod start;
mod statistics;
mod steps;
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
        .routes(routes!(steps::step))
        .routes(routes!(processes::start, processes::list))
        .routes(routes!(processes::get))
        .routes(routes!(output::read))
        .routes(routes!(output::follow))
        .routes(routes!(processes::input))
        .routes(routes!(processes::resize))
        .routes(routes!(processes::signal))
        .routes(routes!(files::read, files::write, folders::remove))
        .routes(routes!(folders::stat))
        .routes(routes!(folders::rename))
        .routes(routes!(folders::list, folders::make))
        .routes(routes!(folders::pack, folders::unpack))
        .routes(routes!(folders::watch))
        .routes(routes!(statistics::get))
        .merge(ports::routes())
        .routes(routes!(snapshots::take))
        .routes(routes!(snapshots::fork))
        .routes(routes!(snapshots::list))
        .routes(routes!(snapshots::get, snapshots::delete))
        .routes(routes!(builds::build))
        .routes(routes!(images::list))
        .routes(routes!(images::remove))
        .routes(routes!(images::prune))
        .routes(routes!(backends::list))
        .routes(routes!(placement::dry_run))
        .routes(routes!(budgets::list))
        .routes(routes!(budgets::put, budgets::get, budgets::delete))
        .routes(routes!(usage::cost))
        .routes(routes!(usage::latency))
        .routes(routes!(usage::failures))
        .routes(routes!(receipt::receipt))
}
