//! Servers inside a sandbox.

use std::num::NonZeroU16;

use axum::{
    extract::{
        Request,
        ws::{WebSocketUpgrade, rejection::WebSocketUpgradeRejection},
    },
    response::Response,
    routing::any,
};
use serde::Deserialize;
use utoipa::{IntoParams, OpenApi};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    App,
    auth::{RunningSandbox, SandboxPath},
    error::{ApiError, Problem, Result},
    extract::Path,
    proxy,
};

/// OpenAPI cannot express "any method" or "any subpath", so this route is documented separately.
#[derive(OpenApi)]
#[openapi(paths(http))]
struct ExtraDocs;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::with_openapi(ExtraDocs::openapi())
        .route("/v1/sandboxes/{id}/ports/{port}/http", any(http))
        .route("/v1/sandboxes/{id}/ports/{port}/http/", any(http))
        .route("/v1/sandboxes/{id}/ports/{port}/http/{*path}", any(http))
        .routes(routes!(tcp))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct PortPath {
    /// A port on the sandbox's loopback interface.
    #[param(value_type = u16, example = 8000)]
    port: NonZeroU16,
}

/// Call a server
///
/// Any method, and any path below this one, goes to the HTTP server on that port. Bodies stream, and
/// server-sent events and WebSockets pass. The server never sees the gateway's key. If nothing listens,
/// the code is `port_closed`.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/ports/{port}/http/", tag = "Ports", operation_id = "call_port", params(SandboxPath, PortPath),
    responses((status = OK, description = "The server's own response, whatever its status"), Problem),
)]
async fn http(
    RunningSandbox(sandbox): RunningSandbox,
    Path(PortPath { port }): Path<PortPath>,
    request: Request,
) -> Result<Response> {
    let prefix = proxy::leading_segments(request.uri(), 6);
    proxy::forward(&sandbox, port.get(), &prefix, request).await
}

/// Open a TCP connection
///
/// A WebSocket whose messages are the connection's bytes. It closes with 1000 when the server does, and
/// with 1011 if the connection broke.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/ports/{port}/tcp", tag = "Ports", operation_id = "connect_port", params(SandboxPath, PortPath),
    responses((status = SWITCHING_PROTOCOLS, description = "The WebSocket is open"), Problem),
)]
async fn tcp(
    RunningSandbox(sandbox): RunningSandbox,
    Path(PortPath { port }): Path<PortPath>,
    upgrade: std::result::Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let upgrade = upgrade.map_err(|cause| ApiError::invalid("this route is a WebSocket", cause))?;
    Ok(proxy::tunnel(upgrade, proxy::connect(&sandbox, port.get()).await?))
}
