//! Identifies an envd call's sandbox, checks its token or signature, and resolves its user.

use std::path::{Path, PathBuf};

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, StatusCode, request::Parts},
};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use constant_time_eq::constant_time_eq;
use jiff::Timestamp;
use sandgate_control::{Error, Grant, Handle, Ticket};
use sandgate_link::{RefusalKind, calls::FoundAccount};
use sandgate_model::SandboxId;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use utoipa::IntoParams;

use super::signers::Search;
use crate::{
    App,
    auth::basic_login,
    error::{ApiError, Result},
    extract::header_text,
    limits::RequestPermit,
};

pub(in crate::e2b) const PORT: u16 = 49983;
pub(in crate::e2b) const DEFAULT_USER: &str = "user";

/// The sandbox and port that a request's headers or host name refer to.
pub(in crate::e2b) struct Address {
    pub id: SandboxId,
    pub port: u16,
}

/// Only for the OpenAPI document.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub(super) struct EnvdHeaders {
    /// The `sandboxID` that create or connect returned.
    #[param(rename = "E2b-Sandbox-Id")]
    _id: String,
    /// The `envdAccessToken` from the same response.
    #[param(rename = "X-Access-Token")]
    _token: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct FileQuery {
    /// An absolute path, or one relative to the user's home. If it is left out, each part of a form
    /// is written to the part's file name.
    #[param(example = "/tmp/hello.txt")]
    pub path: Option<String>,
    pub username: Option<String>,
    /// The signature from the SDK's `download_url` or `upload_url`. With it, neither header is needed.
    pub signature: Option<String>,
    /// In seconds since 1970.
    pub signature_expiration: Option<i64>,
}

/// A running sandbox for which the caller has presented a valid token or signature.
pub(super) struct Envd {
    pub sandbox: Handle,
    /// The user name given in the request, if any.
    user: Option<String>,
}

/// The user that a call runs as, and the folders against which its paths are resolved.
pub(super) struct UserContext {
    pub user: Option<String>,
    home: String,
    folder: Option<String>,
}

impl Address {
    pub(in crate::e2b) fn of(headers: &HeaderMap) -> Result<Option<Self>> {
        if let Some(named) = headers.get("host").and_then(|host| Self::in_host(host.to_str().ok()?))
        {
            return Ok(Some(named));
        }
        let Some(id) = header_text(headers, "e2b-sandbox-id") else { return Ok(None) };
        let port = header_text(headers, "e2b-sandbox-port").map_or(Ok(PORT), |port| port.parse());
        Ok(Some(Self {
            id: id.parse().map_err(|cause| ApiError::invalid("E2b-Sandbox-Id", cause))?,
            port: port.map_err(|cause| ApiError::invalid("E2b-Sandbox-Port", cause))?,
        }))
    }

    /// Parses `{port}-{id}.{domain}`. The id must be 32 hex digits, as generated ids are, so that
    /// the gateway's own host name is not mistaken for a sandbox's address.
    fn in_host(host: &str) -> Option<Self> {
        let (port, id) = host.split_once('.')?.0.split_once('-')?;
        let ours = id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        Some(Self {
            id: id.to_ascii_lowercase().parse().ok().filter(|_| ours)?,
            port: port.parse().ok()?,
        })
    }
}

impl FromRequestParts<App> for Envd {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let sandbox =
            redeem(app, &RequestPermit::of(&parts.extensions), &check_token(app, &parts.headers)?)
                .await?;
        Ok(Self { sandbox, user: basic_user(&parts.headers) })
    }
}

impl Envd {
    /// Authorises a `/files` call, which may carry a signature for `operation` instead of the token.
    pub(super) async fn for_file(
        app: &App,
        permit: &RequestPermit,
        headers: &HeaderMap,
        query: &FileQuery,
        operation: &str,
    ) -> Result<Self> {
        let ticket = match &query.signature {
            Some(signature) => check_signature(app, headers, query, operation, signature).await?,
            None => check_token(app, headers)?,
        };
        let user = query.username.clone().filter(|name| !name.is_empty());
        Ok(Self { sandbox: redeem(app, permit, &ticket).await?, user })
    }

    pub(super) async fn user_context(&self) -> Result<UserContext> {
        let found = match self.user.as_deref() {
            None => self.sandbox.login_account(DEFAULT_USER).await.cloned(),
            Some(name) => self.sandbox.account(name, name == DEFAULT_USER).await,
        };
        let FoundAccount { user, home } = found.map_err(|error| match error {
            Error::Refused(refusal) if refusal.kind == RefusalKind::Invalid => {
                unauthenticated(refusal)
            }
            other => other.into(),
        })?;
        Ok(UserContext { user, home, folder: self.sandbox.sandbox().terms.login.folder.clone() })
    }
}

impl UserContext {
    /// An empty path means the template's working folder. A relative path starts at the user's home.
    pub(super) fn resolve(&self, path: &str) -> String {
        let from_home = match path {
            "" => return self.folder.as_ref().unwrap_or(&self.home).clone(),
            _ if path.starts_with('/') => return path.to_owned(),
            "~" => "",
            _ => path.strip_prefix("~/").unwrap_or(path).trim_start_matches('/'),
        };
        Path::new(&self.home)
            .join(from_home)
            .components()
            .collect::<PathBuf>()
            .display()
            .to_string()
    }
}

/// Returns the ticket's sandbox, and counts the request against the limits of the sandbox owner's key.
pub(in crate::e2b) async fn redeem(
    app: &App,
    permit: &RequestPermit,
    ticket: &Ticket,
) -> Result<Handle> {
    let owner = permit.track_reply_memory(app.control.sandboxes.redeem(ticket).await?);
    permit.acquire_slot(owner.key())?;
    Ok(app.control.sandboxes.handle(&owner, ticket.sandbox()).await?)
}

pub(in crate::e2b) async fn health(app: &App, headers: &HeaderMap) -> Result<StatusCode> {
    app.control.sandboxes.check_health(&check_token(app, headers)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn check_token(app: &App, headers: &HeaderMap) -> Result<Ticket> {
    let missing = || ApiError::invalid("E2b-Sandbox-Id", "this header must name the sandbox");
    let Address { id, .. } = Address::of(headers)?.ok_or_else(missing)?;
    let token = header_text(headers, "x-access-token").unwrap_or_default();
    app.control.tokens.check(&id, Grant::Work, &token).ok_or_else(|| {
        unauthenticated(
            "`X-Access-Token` does not hold this sandbox's token; if the gateway's token secret has \
             changed or differs between replicas, fix that and connect again",
        )
    })
}

async fn check_signature(
    app: &App,
    headers: &HeaderMap,
    query: &FileQuery,
    operation: &str,
    signature: &str,
) -> Result<Ticket> {
    let wrong = || unauthenticated("the signature fits no sandbox that runs or is paused");
    let given =
        signature.strip_prefix("v1_").and_then(|text| BASE64_STANDARD_NO_PAD.decode(text).ok());
    let given = given.ok_or_else(wrong)?;
    if query.signature_expiration.is_some_and(|expiry| expiry < Timestamp::now().as_second()) {
        return Err(unauthenticated("the signature has expired"));
    }
    let (path, user) =
        (query.path.as_deref().unwrap_or_default(), query.username.as_deref().unwrap_or_default());
    let start = Sha256::new_with_prefix(format!("{path}:{operation}:{user}:"));
    let end = query.signature_expiration.map(|expiry| format!(":{expiry}")).unwrap_or_default();
    let signs = |token: &str| {
        constant_time_eq(&start.clone().chain_update(token).chain_update(&end).finalize(), &given)
    };
    if let Some(Address { id, .. }) = Address::of(headers)? {
        let token = app.control.tokens.issue(&id, Grant::Work);
        return app
            .control
            .tokens
            .check(&id, Grant::Work, &token)
            .filter(|_| signs(&token))
            .ok_or_else(wrong);
    }
    match app.signers.find(&app.control, &app.store, signs).await? {
        Search::Found(ticket) => Ok(ticket),
        Search::NotFound => Err(wrong()),
        Search::Skipped => Err(unauthenticated(
            "the signature fits no recently used sandbox, and too many wrong signatures have come in to try \
             the others; try again, or name the sandbox in the header `E2b-Sandbox-Id`",
        )),
    }
}

/// The user name in `Authorization: Basic`. It only selects a user and is not a credential.
fn basic_user(headers: &HeaderMap) -> Option<String> {
    let (user, _) = basic_login(&header_text(headers, "authorization")?)?;
    Some(user).filter(|name| !name.is_empty())
}

fn unauthenticated(message: impl ToString) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "unauthenticated", message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relative_paths_start_at_home() {
        let context =
            UserContext { user: None, home: "/home/red".into(), folder: Some("/app".into()) };
        for (given, meant) in [
            ("", "/app"),
            ("~", "/home/red"),
            (".", "/home/red"),
            ("~//a/", "/home/red/a"),
            ("./a", "/home/red/a"),
            ("~a", "/home/red/~a"),
            ("/etc", "/etc"),
        ] {
            assert_eq!(context.resolve(given), meant);
        }
    }

    #[test]
    fn a_gateways_own_name_is_no_address() {
        let id = SandboxId::random();
        let address = Address::in_host(&format!("3000-{id}.localhost:8080")).unwrap();
        assert_eq!((address.id, address.port), (id.clone(), 3000));
        for host in
            ["10-0-0-7.pods.test", "1-gateway.test", "127.0.0.1:80", &format!("70000-{id}.test")]
        {
            assert!(Address::in_host(host).is_none(), "{host}");
        }
    }
}
