//! Requests to a registry with one caller's login, which signs in whenever the registry asks.

use parking_lot::Mutex;
use reqwest::{Method, Request, RequestBuilder, Response, StatusCode, Url, header};
use sandgate_model::{Credentials, HttpUrl};
use serde::Deserialize;

use super::{
    error::{RegistryError, Result},
    limits::{DOCUMENT_TIMEOUT, MAX_DOCUMENT_BYTES},
    reach::Route,
};
use crate::http;

#[derive(Clone, Copy)]
pub(crate) enum Access {
    Pull,
    Push,
}

pub(super) struct Session {
    route: Route,
    scope: String,
    credentials: Option<Credentials>,
    pass: Mutex<Pass>,
}

/// What the registry last asked to be shown.
enum Pass {
    Nothing,
    Login,
    Token(String),
}

/// Registries use either name, or both.
#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

impl Session {
    pub(super) fn new(
        route: Route,
        repository: &str,
        access: Access,
        credentials: Option<Credentials>,
    ) -> Self {
        let scope = match access {
            Access::Pull => format!("repository:{repository}:pull"),
            Access::Push => format!("repository:{repository}:pull,push"),
        };
        Self { route, scope, credentials, pass: Mutex::new(Pass::Nothing) }
    }

    pub(super) fn base(&self) -> &HttpUrl {
        &self.route.base
    }

    pub(super) fn request(&self, method: Method, url: Url) -> RequestBuilder {
        self.route.request(method, url)
    }

    /// A stream cannot be sent twice, so a request that signs in must come just before one.
    pub(super) async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let again = request.try_clone();
        let response = self.route.send(self.with_pass(request)?).await?;
        match again {
            Some(again)
                if response.status() == StatusCode::UNAUTHORIZED
                    && self.is_the_registry(response.url()) =>
            {
                let pass = self.meet_challenge(&response).await?;
                *self.pass.lock() = pass;
                self.route.send(self.with_pass(again)?).await
            }
            _ => Ok(response),
        }
    }

    /// Downloads and uploads may be sent on to a store, which must not learn the login.
    fn is_the_registry(&self, url: &Url) -> bool {
        url.origin() == self.base().origin()
    }

    fn with_pass(&self, request: RequestBuilder) -> Result<Request> {
        let (client, request) = request.build_split();
        let request = request?;
        if !self.is_the_registry(request.url()) {
            return Ok(request);
        }
        let request = RequestBuilder::from_parts(client, request);
        let request = match &*self.pass.lock() {
            Pass::Nothing => request,
            Pass::Login => self.with_login(request),
            Pass::Token(token) => request.bearer_auth(token),
        };
        Ok(request.build()?)
    }

    fn with_login(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.credentials {
            Some(login) => request.basic_auth(&login.username, Some(&login.password)),
            None => request,
        }
    }

    async fn meet_challenge(&self, refusal: &Response) -> Result<Pass> {
        let headers = refusal.headers().get_all(header::WWW_AUTHENTICATE).iter();
        let bearer = headers
            .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
            .flatten()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        let Some(bearer) = bearer else { return Ok(Pass::Login) };
        let parameter = |wanted: &str| {
            let found = bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = parameter("realm").and_then(|realm| realm.parse().ok());
        let ask = self
            .request(Method::GET, realm.ok_or(RegistryError::NoRegistry)?)
            .query(&[("scope", Some(self.scope.clone())), ("service", parameter("service"))])
            .timeout(DOCUMENT_TIMEOUT);
        let answer = self.route.send(self.with_login(ask).build()?).await?;
        let grant = serde_json::from_slice::<Grant>(&whole(success(answer).await?).await?).ok();
        let tokens = grant.into_iter().flat_map(|grant| [grant.token, grant.access_token]);
        let token = tokens.flatten().find(|token| !token.is_empty());
        token.map(Pass::Token).ok_or(RegistryError::NoRegistry)
    }
}

pub(super) async fn success(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = tokio::time::timeout(DOCUMENT_TIMEOUT, whole(response)).await;
    Err(RegistryError::refusal(status, &body.ok().and_then(Result::ok).unwrap_or_default()))
}

pub(super) async fn whole(response: Response) -> Result<Vec<u8>> {
    http::body_within(MAX_DOCUMENT_BYTES, response).await?.ok_or(RegistryError::TooLarge)
}
