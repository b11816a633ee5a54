//! The proxy to servers inside a sandbox, shared by all dialects. Bodies stream in both directions.

mod headers;
mod tunnel;

use axum::{
    body::Body,
    extract::Request,
    http::{StatusCode, Uri, Version},
    response::Response,
};
use hyper::{client::conn::http1, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use sandgate_control::{Error, Handle, Port};
use sandgate_link::RefusalKind;
pub(crate) use tunnel::tunnel;

use crate::error::{ApiError, Result};

/// The code of the error that [`connect`] and [`forward`] give where nothing listens.
pub(crate) const PORT_CLOSED: &str = "port_closed";

pub(crate) async fn connect(sandbox: &Handle, port: u16) -> Result<Port> {
    sandbox.connect_port(port).await.map_err(|error| match error {
        Error::Refused(refusal) if refusal.kind == RefusalKind::NotFound => {
            ApiError::new(StatusCode::BAD_GATEWAY, PORT_CLOSED, refusal)
        }
        other => other.into(),
    })
}

/// Forwards a request to the port, including any upgrade such as a WebSocket.
///
/// `prefix` is the part of the request's path that maps to the server's root. It may be empty.
pub(crate) async fn forward(
    sandbox: &Handle,
    port: u16,
    prefix: &str,
    mut request: Request,
) -> Result<Response> {
    let caller = request.extensions_mut().remove::<OnUpgrade>();
    *request.uri_mut() = without_prefix(prefix, request.uri())?;
    *request.version_mut() = Version::HTTP_11;
    headers::filter_request(request.headers_mut(), sandbox, port, prefix);

    let failed = |error: hyper::Error| {
        let message = format!("the server on port {port} gave no HTTP response: {error}");
        ApiError::new(StatusCode::BAD_GATEWAY, "bad_response", message)
    };
    let connection = TokioIo::new(connect(sandbox, port).await?);
    // Some small servers match header names case-sensitively.
    let (mut sender, connection) = http1::Builder::new()
        .title_case_headers(true)
        .handshake(connection)
        .await
        .map_err(failed)?;
    tokio::spawn(connection.with_upgrades());
    let mut response = sender.send_request(request).await.map_err(failed)?;

    if let (StatusCode::SWITCHING_PROTOCOLS, Some(caller)) = (response.status(), caller) {
        tokio::spawn(splice(caller, hyper::upgrade::on(&mut response)));
    }
    *response.version_mut() = Version::HTTP_11;
    let upgraded = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    headers::filter_response(response.headers_mut(), upgraded, port, prefix);
    Ok(response.map(Body::new))
}

/// The first `count` segments of the path, still percent-encoded, as the prefix for [`forward`].
pub(crate) fn leading_segments(uri: &Uri, count: usize) -> String {
    let path = uri.path();
    path[..path.match_indices('/').nth(count).map_or(path.len(), |(at, _)| at)].to_owned()
}

fn without_prefix(prefix: &str, uri: &Uri) -> Result<Uri> {
    let whole = uri.path_and_query().map_or("/", |whole| whole.as_str());
    let rest = whole.strip_prefix(prefix).unwrap_or(whole);
    let rest = format!("/{}", rest.strip_prefix('/').unwrap_or(rest));
    Uri::builder().path_and_query(rest).build().map_err(|cause| ApiError::invalid("path", cause))
}

async fn splice(caller: OnUpgrade, server: OnUpgrade) {
    if let Ok((caller, server)) = tokio::try_join!(caller, server) {
        let (mut caller, mut server) = (TokioIo::new(caller), TokioIo::new(server));
        let _ = tokio::io::copy_bidirectional(&mut caller, &mut server).await;
    }
}
