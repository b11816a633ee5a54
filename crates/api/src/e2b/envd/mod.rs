//! The routes of `envd`, E2B's daemon inside a sandbox. Here the gateway serves them, by calling
//! the sandbox agent.

mod access;
mod files;
mod folders;
mod frame;
mod gzip;
mod input;
mod processes;
mod rpc;
mod signers;
mod watch;

pub use signers::Signers;

pub(super) use access::{Address, DEFAULT_USER, PORT, health, redeem};
use axum::middleware::{from_fn, map_response};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::errors;
use crate::App;

pub(super) fn routes() -> OpenApiRouter<App> {
    let files = OpenApiRouter::new()
        .routes(routes!(files::read, files::write))
        .route_layer(map_response(async |response| errors::render(response, errors::sandbox)));
    OpenApiRouter::new()
        .routes(routes!(processes::start))
        .routes(routes!(processes::connect))
        .routes(routes!(processes::list))
        .routes(routes!(input::send))
        .routes(routes!(input::stream))
        .routes(routes!(input::close))
        .routes(routes!(input::signal))
        .routes(routes!(input::resize))
        .routes(routes!(folders::stat))
        .routes(routes!(folders::list))
        .routes(routes!(folders::make))
        .routes(routes!(folders::rename))
        .routes(routes!(folders::remove))
        .routes(routes!(watch::stream))
        .routes(routes!(watch::open))
        .routes(routes!(watch::read))
        .routes(routes!(watch::close))
        .route_layer(from_fn(rpc::enforce_protocol))
        .merge(files)
}
