//! Proxies requests that name a sandbox's port in a header or in the host name.

use axum::{
    extract::{Request, State},
    http::StatusCode,
    middleware::Next,
    response::{IntoResponse, Response},
};
use sandgate_control::Grant;

use super::{
    envd::{self, Address},
    errors,
};
use crate::{
    App,
    error::{ApiError, Result},
    extract::header_text,
    limits::RequestPermit,
    proxy,
};

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
const OUR_HEADERS: [&str; 3] = [TRAFFIC_TOKEN, "e2b-sandbox-id", "e2b-sandbox-port"];

/// Middleware that runs before every route, because a proxied request can have any path.
pub(crate) async fn intercept(State(app): State<App>, request: Request, next: Next) -> Response {
    let response = match Address::of(request.headers()) {
        Ok(Some(address)) if address.port != envd::PORT => {
            forward(&app, address, request).await.into_response()
        }
        // This is envd's health check. Without a sandbox address, `/health` is the gateway's own probe.
        Ok(Some(_)) if request.uri().path() == "/health" => {
            envd::health(&app, request.headers()).await.into_response()
        }
        Ok(_) => return errors::reject_unsupported(request, next).await,
        Err(malformed) => malformed.into_response(),
    };
    errors::render(response, errors::sandbox)
}

async fn forward(
    app: &App,
    Address { id, port }: Address,
    mut request: Request,
) -> Result<Response> {
    // Without keys, ports are public by default because only this machine reaches them.
    if !app.control.keys.are_needed() {
        crate::auth::refuse_forwarded(request.headers())?;
    }
    let token = header_text(request.headers(), TRAFFIC_TOKEN).unwrap_or_default();
    let ticket = match app.control.tokens.check(&id, Grant::Ports, &token) {
        Some(ticket) => ticket,
        None => app.control.sandboxes.public_ticket(&id).await?.ok_or_else(|| {
            let message = format!(
                "this sandbox's ports need its traffic token, in the header `{TRAFFIC_TOKEN}`"
            );
            ApiError::new(StatusCode::FORBIDDEN, "permission_denied", message)
        })?,
    };
    for name in OUR_HEADERS {
        request.headers_mut().remove(name);
    }
    let sandbox = envd::redeem(app, &RequestPermit::of(request.extensions()), &ticket).await?;
    let forwarded = proxy::forward(&sandbox, port, "", request).await;
    forwarded.map_err(|error| match error.code {
        // The SDKs look for these words.
        proxy::PORT_CLOSED => ApiError {
            message: format!("The sandbox runs, but its port is not open: {}", error.message),
            ..error
        },
        _ => error,
    })
}
