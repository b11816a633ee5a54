//! Authenticates a request, by finding its API key in any header that an SDK uses.

use std::net::IpAddr;

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, StatusCode, header, request::Parts, uri::Authority},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use sandgate_control::{Caller, Handle};
use sandgate_model::SandboxId;
use serde::Deserialize;

use crate::{
    App,
    error::{ApiError, Result},
    extract::Path,
    limits::RequestPermit,
};

/// Every header that may hold a gateway key.
pub(crate) const KEY_HEADERS: [&str; 4] =
    ["authorization", "xrl-authorization", "x-key", "x-api-key"];

/// An authenticated caller whose request has taken a request slot (see [`crate::limits`]).
pub(crate) struct Authorized(pub(crate) Caller);

/// An authenticated caller whose request has no slot yet. The handler must wait for a slot itself.
pub(crate) struct Authenticated(pub(crate) Caller, pub(crate) RequestPermit);

/// The running sandbox named by the path's `{id}`. The caller must have access to it.
pub(crate) struct RunningSandbox(pub(crate) Handle);

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
pub(crate) struct SandboxPath {
    /// The sandbox's id, as its start returned it.
    #[param(value_type = String)]
    pub(crate) id: SandboxId,
}

impl FromRequestParts<App> for Authenticated {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let caller = app.control.keys.authenticate(offered_keys(&parts.headers))?;
        if caller.key().is_none() {
            refuse_forwarded(&parts.headers)?;
            refuse_web_pages(parts)?;
        }
        let permit = RequestPermit::of(&parts.extensions);
        permit.set_key(caller.key());
        Ok(Self(permit.track_reply_memory(caller), permit))
    }
}

impl FromRequestParts<App> for Authorized {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let Authenticated(caller, permit) = Authenticated::from_request_parts(parts, app).await?;
        permit.acquire_slot(caller.key())?;
        Ok(Self(caller))
    }
}

impl FromRequestParts<App> for RunningSandbox {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let Authorized(caller) = Authorized::from_request_parts(parts, app).await?;
        let Path(SandboxPath { id }) = Path::from_request_parts(parts, app).await?;
        Ok(Self(app.control.sandboxes.handle(&caller, &id).await?))
    }
}

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = String> {
    let values = KEY_HEADERS.into_iter().flat_map(|name| headers.get_all(name));
    values.filter_map(|value| value.to_str().ok()).map(key_in)
}

pub(crate) fn key_in(value: &str) -> String {
    match value.split_once(' ') {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case("bearer") => key.to_owned(),
        // Clients that cannot set a header put the key in the base URL, as its password.
        _ => basic_login(value).map_or_else(|| value.to_owned(), |(_, password)| password),
    }
}

/// The user and the password in an `Authorization: Basic` value.
pub(crate) fn basic_login(value: &str) -> Option<(String, String)> {
    let (_, login) =
        value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    let login = String::from_utf8(BASE64_STANDARD.decode(login.trim()).ok()?).ok()?;
    let (user, password) = login.split_once(':').unwrap_or((&login, ""));
    Some((user.to_owned(), password.to_owned()))
}

/// For a gateway without keys, which trusts only this machine. A proxy here connects over loopback too,
/// but its clients may be anywhere.
pub(crate) fn refuse_forwarded(headers: &HeaderMap) -> Result<()> {
    const OTHER_MARKS: [&str; 5] =
        ["forwarded", "via", "x-real-ip", "true-client-ip", "cf-connecting-ip"];
    let is_mark = |name: &&str| name.starts_with("x-forwarded-") || OTHER_MARKS.contains(name);
    let Some(mark) = headers.keys().map(|name| name.as_str()).find(is_mark) else { return Ok(()) };
    let message = format!(
        "a gateway without keys refuses a request that came through a proxy, as the header `{mark}` \
         shows; make a key with `sandgate keys create NAME`"
    );
    Err(ApiError::new(StatusCode::FORBIDDEN, "foreign_origin", message))
}

/// Rejects requests from other web pages, which could otherwise run commands on a gateway without
/// keys. `Origin` catches cross-site requests to loopback, and `Host` catches DNS rebinding.
fn refuse_web_pages(parts: &Parts) -> Result<()> {
    let text = |name| parts.headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host =
        text(header::HOST).or(parts.uri.authority().map(Authority::as_str)).unwrap_or("localhost");
    let foreign = if !host.parse().is_ok_and(|host| is_loopback(&host)) {
        "Host"
    } else if text(header::ORIGIN).is_some_and(|origin| {
        origin.strip_prefix("http://").or(origin.strip_prefix("https://")) != Some(host)
    }) {
        "Origin"
    } else {
        return Ok(());
    };
    let message = format!(
        "a gateway without keys refuses a foreign `{foreign}` header; call it as 127.0.0.1 or localhost, \
         or make a key with `sandgate keys create NAME`"
    );
    Err(ApiError::new(StatusCode::FORBIDDEN, "foreign_origin", message))
}

fn is_loopback(authority: &Authority) -> bool {
    let host = authority.host();
    host.eq_ignore_ascii_case("localhost")
        || host
            .trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}
