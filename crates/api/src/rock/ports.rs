//! Servers inside a sandbox. Their responses have no envelope, and failures have HTTP statuses.

use std::num::NonZeroU16;

use axum::{
    extract::{
        Request,
        ws::{
            CloseFrame, Message, WebSocketUpgrade, close_code, rejection::WebSocketUpgradeRejection,
        },
    },
    http::{StatusCode, Uri},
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
    extract::Query,
    proxy,
};

const DEFAULT_PORT: u16 = 8080;
const VNC_PORT: u16 = 8006;
const PORT_HEADER: &str = "x-rock-target-port";
const PORT_PARAMETER: &str = "rock_target_port=";
/// The segments of `/apis/envs/sandbox/v1/sandboxes/{id}/proxy`.
const ROUTE_SEGMENTS: usize = 7;
/// What fits into a WebSocket's close frame.
const MAX_REASON_BYTES: usize = 123;

/// OpenAPI cannot express "any method" or "any subpath", so these routes are documented separately.
#[derive(OpenApi)]
#[openapi(paths(proxy, vnc))]
struct ExtraDocs;

/// These routes use full paths, because the proxy needs the prefix that a nested router would strip.
pub(super) fn routes() -> OpenApiRouter<App> {
    let described = OpenApiRouter::with_openapi(ExtraDocs::openapi()).routes(routes!(portforward));
    ["", "/", "/{*path}"].into_iter().fold(described, |routes, below| {
        routes
            .route(&format!("/apis/envs/sandbox/v1/sandboxes/{{id}}/proxy{below}"), any(proxy))
            .route(&format!("/apis/envs/sandbox/v1/sandboxes/{{id}}/vnc{below}"), any(vnc))
    })
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Forward {
    /// A port on the sandbox's loopback interface, 1024 or above.
    #[param(example = 8080)]
    port: u16,
}

/// Call a server
///
/// Proxies any method, any subpath and WebSockets to port 8080 in the sandbox. To choose another
/// port, use one of `/proxy/port/{n}/...`, the header `X-ROCK-Target-Port`, or
/// `?rock_target_port=`.
#[utoipa::path(
    get, path = "/apis/envs/sandbox/v1/sandboxes/{id}/proxy/", params(SandboxPath),
    responses((status = OK, description = "The server's own response, whatever its status"), Problem),
)]
async fn proxy(RunningSandbox(sandbox): RunningSandbox, mut request: Request) -> Result<Response> {
    let (port, prefix) = take_port(&mut request)?;
    proxy::forward(&sandbox, port, &prefix, request).await
}

/// Call the VNC server
///
/// The same as the proxy route, but always to port 8006.
#[utoipa::path(
    get, path = "/apis/envs/sandbox/v1/sandboxes/{id}/vnc/", params(SandboxPath),
    responses((status = OK, description = "The server's own response, whatever its status"), Problem),
)]
async fn vnc(RunningSandbox(sandbox): RunningSandbox, request: Request) -> Result<Response> {
    let prefix = proxy::leading_segments(request.uri(), ROUTE_SEGMENTS);
    proxy::forward(&sandbox, VNC_PORT, &prefix, request).await
}

/// Open a TCP connection
///
/// A WebSocket whose messages are the connection's bytes. It closes with 1008 for a port below 1024, and
/// with 1011 if nothing listens.
#[utoipa::path(
    get, path = "/apis/envs/sandbox/v1/sandboxes/{id}/portforward", params(SandboxPath, Forward),
    responses((status = SWITCHING_PROTOCOLS, description = "The WebSocket is open"), Problem),
)]
async fn portforward(
    RunningSandbox(sandbox): RunningSandbox,
    Query(Forward { port }): Query<Forward>,
    upgrade: std::result::Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let upgrade = upgrade.map_err(|cause| ApiError::invalid("this route is a WebSocket", cause))?;
    if port < 1024 {
        return Ok(closed(upgrade, close_code::POLICY, &format!("port {port} is below 1024")));
    }
    Ok(match proxy::connect(&sandbox, port).await {
        Ok(connection) => proxy::tunnel(upgrade, connection),
        Err(error) => closed(upgrade, close_code::ERROR, &error.message),
    })
}

fn closed(upgrade: WebSocketUpgrade, code: u16, reason: &str) -> Response {
    let reason = reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].into();
    upgrade.on_upgrade(async move |mut socket| {
        drop(socket.send(Message::Close(Some(CloseFrame { code, reason }))).await);
    })
}

/// Removes the target port from the request and returns it, with the path prefix that maps to the
/// server's root.
fn take_port(request: &mut Request) -> Result<(u16, String)> {
    let refuse = |cause: &str| ApiError::new(StatusCode::BAD_REQUEST, "invalid_request", cause);
    let uri = request.uri().clone();
    let in_path = match Vec::from_iter(uri.path().split('/').skip(1 + ROUTE_SEGMENTS).take(2))[..] {
        ["port", port] => Some(port),
        _ => None,
    };
    let prefix = proxy::leading_segments(&uri, ROUTE_SEGMENTS + in_path.map_or(0, |_| 2));
    let header = request.headers_mut().remove(PORT_HEADER);
    let in_header = header.as_ref().map(|value| value.to_str().unwrap_or_default());
    let pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
    let (ours, theirs): (Vec<_>, _) = pairs.partition(|pair| pair.starts_with(PORT_PARAMETER));
    if !ours.is_empty() {
        let separator = if theirs.is_empty() { "" } else { "?" };
        let rest = format!("{}{separator}{}", uri.path(), theirs.join("&"));
        *request.uri_mut() = Uri::try_from(rest).map_err(|cause| refuse(&cause.to_string()))?;
    }

    let in_query = ours.iter().map(|pair| &pair[PORT_PARAMETER.len()..]);
    match Vec::from_iter(in_query.chain(in_path).chain(in_header))[..] {
        [] => Ok((DEFAULT_PORT, prefix)),
        [port] => match port.parse::<NonZeroU16>() {
            Ok(port) => Ok((port.get(), prefix)),
            Err(_) => Err(refuse(&format!("port: expected 1 to 65535, got `{port}`"))),
        },
        _ => Err(refuse(
            "port: give it only once, in the path, `X-ROCK-Target-Port` or `rock_target_port`",
        )),
    }
}
