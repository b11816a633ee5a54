//! E2B's dialect. One port serves three of E2B's services: the platform API, each sandbox's daemon
//! `envd`, and the proxy to sandboxes' ports.

mod builds;
mod create;
mod envd;
mod errors;
mod lifecycle;
mod listing;
mod metrics;
mod ports;
mod snapshots;
mod templates;
mod view;

use axum::middleware::map_response;
pub use envd::Signers;
pub(crate) use ports::intercept;
use serde::Deserialize;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::App;

/// The `[e2b]` table of the configuration.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Makes ports reachable without a token by default, even when the gateway needs keys.
    pub public_ports: bool,
}

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create::create, listing::list))
        .routes(routes!(create::create_v1))
        .routes(routes!(lifecycle::connect))
        .routes(routes!(lifecycle::connect_v1))
        .routes(routes!(lifecycle::get, lifecycle::kill))
        .routes(routes!(lifecycle::set_timeout))
        .routes(routes!(lifecycle::refresh))
        .routes(routes!(lifecycle::pause))
        .routes(routes!(lifecycle::set_retention))
        .routes(routes!(metrics::metrics))
        .routes(routes!(snapshots::take))
        .routes(routes!(snapshots::fork))
        .routes(routes!(snapshots::list))
        .routes(routes!(templates::add))
        .routes(routes!(builds::build))
        .routes(routes!(builds::status))
        .routes(routes!(templates::exists))
        .routes(routes!(templates::delete))
        .route_layer(map_response(async |response| errors::render(response, errors::platform)))
        .merge(envd::routes())
}
