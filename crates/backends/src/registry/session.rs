//! Sends requests to a registry with one login, and authenticates whenever the registry
//! asks for it.

use parking_lot::Mutex;
use reqwest::{Method, Request, RequestBuilder, Response, StatusCode, Url, header};
use sandgate_model::{Credentials, HttpUrl, RegistryLogin};
use serde::Deserialize;

use super::{
    credentials,
    error::{RegistryError, Result},
    limits::{DOCUMENT_TIMEOUT, MAX_DOCUMENT_BYTES},
    retry::{check_long_wait, note_long_wait, retry_after},
    routing::Route,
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
    login: Option<RegistryLogin>,
    authorization: Mutex<Authorization>,
}

/// The kind of authorization that the registry last asked for.
enum Authorization {
    Anonymous,
    Login(Option<Credentials>),
    Token(String),
}

/// A token server's response. Registries use either field, or both.
#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

impl Session {
    pub(super) fn new(
        route: Route,
        repository: &str,
        access: Access,
        login: Option<RegistryLogin>,
    ) -> Self {
        let scope = match access {
            Access::Pull => format!("repository:{repository}:pull"),
            Access::Push => format!("repository:{repository}:pull,push"),
        };
        Self { route, scope, login, authorization: Mutex::new(Authorization::Anonymous) }
    }

    pub(super) fn base(&self) -> &HttpUrl {
        &self.route.base
    }

    pub(super) fn request(&self, method: Method, url: Url) -> RequestBuilder {
        self.route.request(method, url)
    }

    /// Sends a request, and repeats it with authorization if the registry asks for that. A request
    /// with a streamed body cannot be repeated, so another request must authenticate just before
    /// it.
    pub(super) async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let client = format!("{} {} {:?}", self.base().as_str(), self.scope, self.login);
        check_long_wait(&client)?;
        match self.send_authorized(request).await {
            // The operator chose this address, so no answer means an outage and not a caller's mistake.
            Err(RegistryError::Unreachable(cause))
                if matches!(self.login, Some(RegistryLogin::Storage(_))) =>
            {
                Err(RegistryError::Interrupted(cause))
            }
            sent => sent.inspect(|response| note_long_wait(&client, response)),
        }
    }

    async fn send_authorized(&self, request: RequestBuilder) -> Result<Response> {
        let again = request.try_clone();
        let response = self.route.send(self.authorize(request)?).await?;
        let Some(again) = again.filter(|_| self.is_challenge(&response)) else {
            return Ok(response);
        };

        let first = credentials::fetch(self.login.as_ref(), None).await?;
        let outcome = self.repeat(&again, &response, first.as_ref()).await;
        let was_refused = match &outcome {
            Ok(response) => matches!(response.status().as_u16(), 401 | 403),
            Err(error) => matches!(error, RegistryError::Denied),
        };
        if was_refused {
            // A credential helper's answer may have expired.
            let second = credentials::fetch(self.login.as_ref(), first.as_ref()).await?;
            if second != first {
                return self.repeat(&again, &response, second.as_ref()).await;
            }
        }
        outcome
    }

    fn is_challenge(&self, response: &Response) -> bool {
        response.status() == StatusCode::UNAUTHORIZED && self.is_the_registry(response.url())
    }

    /// Answers the challenge in `refusal`, and sends `request` again.
    async fn repeat(
        &self,
        request: &RequestBuilder,
        refusal: &Response,
        credentials: Option<&Credentials>,
    ) -> Result<Response> {
        let request = request.try_clone().ok_or(RegistryError::Denied)?;
        let authorization = self.answer_challenge(refusal, credentials).await?;
        *self.authorization.lock() = authorization;
        self.route.send(self.authorize(request)?).await
    }

    /// Downloads and uploads may be redirected to a storage service, which must not receive the
    /// login.
    fn is_the_registry(&self, url: &Url) -> bool {
        url.origin() == self.base().origin()
    }

    fn authorize(&self, request: RequestBuilder) -> Result<Request> {
        let (client, request) = request.build_split();
        let request = request?;
        if !self.is_the_registry(request.url()) {
            return Ok(request);
        }
        let request = RequestBuilder::from_parts(client, request);
        let request = match &*self.authorization.lock() {
            Authorization::Anonymous => request,
            Authorization::Login(credentials) => with_login(request, credentials.as_ref()),
            Authorization::Token(token) => request.bearer_auth(token),
        };
        Ok(request.build()?)
    }

    /// The registry names its token server, but only the operator decides which hosts get the
    /// operator's login.
    fn check_token_server(&self, realm: &Url) -> Result<()> {
        let Some(login) = self.login.as_ref().and_then(RegistryLogin::configured) else {
            return Ok(());
        };
        let mut host = realm.host_str().unwrap_or_default().to_owned();
        host.extend(realm.port().map(|port| format!(":{port}")));
        let is_listed = login.token_hosts.contains(&host)
            && (realm.scheme() == "https" || self.base().scheme() == "http");
        if is_listed || self.is_the_registry(realm) {
            Ok(())
        } else {
            Err(RegistryError::TokenHost(host))
        }
    }

    async fn answer_challenge(
        &self,
        refusal: &Response,
        credentials: Option<&Credentials>,
    ) -> Result<Authorization> {
        let headers = refusal.headers().get_all(header::WWW_AUTHENTICATE).iter();
        let bearer = headers
            .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
            .flatten()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        let Some(bearer) = bearer else { return Ok(Authorization::Login(credentials.cloned())) };
        let parameter = |wanted: &str| {
            let found = bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = parameter("realm").and_then(|realm| realm.parse().ok());
        let realm = realm.ok_or(RegistryError::InvalidResponse)?;
        if credentials.is_some() {
            self.check_token_server(&realm)?;
        }
        // To mount a layer or to delete an image takes rights that only the challenge names.
        let demanded =
            parameter("scope").filter(|_| self.scope.ends_with("push")).unwrap_or_default();
        let more = demanded.split_whitespace().filter(|scope| *scope != self.scope);
        let ask = self
            .request(Method::GET, realm)
            .query(&[("scope", Some(self.scope.clone())), ("service", parameter("service"))])
            .query(&Vec::from_iter(more.map(|scope| ("scope", scope))))
            .timeout(DOCUMENT_TIMEOUT);
        let answer = self.route.send(with_login(ask, credentials).build()?).await?;
        let grant = serde_json::from_slice::<TokenResponse>(
            &read_body(require_success(answer).await?).await?,
        )
        .ok();
        let tokens = grant.into_iter().flat_map(|grant| [grant.token, grant.access_token]);
        let token = tokens.flatten().find(|token| !token.is_empty());
        token.map(Authorization::Token).ok_or(RegistryError::InvalidResponse)
    }
}

fn with_login(request: RequestBuilder, credentials: Option<&Credentials>) -> RequestBuilder {
    match credentials {
        Some(login) => request.basic_auth(&login.username, Some(&login.password)),
        None => request,
    }
}

pub(super) async fn require_success(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let retry_after = retry_after(response.headers());
    let body = tokio::time::timeout(DOCUMENT_TIMEOUT, read_body(response)).await;
    let body = body.ok().and_then(Result::ok).unwrap_or_default();
    Err(RegistryError::from_response(status, retry_after, &body))
}

pub(super) async fn read_body(response: Response) -> Result<Vec<u8>> {
    http::read_limited_body(MAX_DOCUMENT_BYTES, response).await?.ok_or(RegistryError::TooLarge)
}
