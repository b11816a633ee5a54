//! E2B's control API, for sandboxes, snapshots and the state of templates.

use std::{collections::BTreeMap, num::NonZeroU32, sync::OnceLock, time::Duration};

use jiff::Timestamp;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{
    sync::Mutex,
    time::{Interval, MissedTickBehavior},
};

use super::http::{self, Endpoint, RequestError, if_found, send};
use crate::{BackendError, error::Result};

pub(super) struct Api {
    endpoint: Endpoint,
    key: String,
    create_interval: Mutex<Interval>,
    /// Set by the first create or connect call that succeeds.
    routes: OnceLock<Routes>,
}

/// Which create and connect routes the server has.
#[derive(Clone, Copy, PartialEq)]
enum Routes {
    /// Hosted E2B's, under `/v2`. Only these take an idempotency key.
    Versioned,
    /// The open-source server's. Hosted E2B has deprecated them.
    Unversioned,
}

/// One build of a template. A snapshot is a template with a single build.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Build {
    /// The template's id, which E2B does not repeat in each build.
    #[serde(skip)]
    pub template: String,
    #[serde(rename = "buildID")]
    pub id: String,
    /// `waiting`, `building`, `ready` or `error`.
    pub status: String,
    pub created_at: Timestamp,
}

#[derive(Deserialize)]
struct SnapshotInfo {
    #[serde(rename = "snapshotID")]
    id: String,
}

/// E2B's description of a sandbox. The create, connect, get and list calls each return only some of
/// the fields.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SandboxInfo {
    #[serde(rename = "sandboxID")]
    pub id: String,
    pub envd_access_token: Option<String>,
    pub traffic_access_token: Option<String>,
    pub state: Option<String>,
    pub started_at: Option<Timestamp>,
    /// When a running sandbox times out, or when the state of a paused sandbox was saved.
    pub end_at: Option<Timestamp>,
    pub cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    pub metadata: Option<BTreeMap<String, String>>,
}

impl SandboxInfo {
    pub(super) fn is_paused(&self) -> bool {
        self.state.as_deref() == Some("paused")
    }
}

impl Api {
    pub(super) fn new(endpoint: Endpoint, key: String, creates_per_second: NonZeroU32) -> Self {
        let mut interval = tokio::time::interval(
            (Duration::from_secs(1) / creates_per_second.get()).max(Duration::from_micros(1)),
        );
        interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { endpoint, key, create_interval: interval.into(), routes: OnceLock::new() }
    }

    pub(super) fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.endpoint
            .request(method, path)
            .header("x-api-key", &self.key)
            .timeout(http::REQUEST_TIMEOUT)
    }

    /// Creates a sandbox. Returns `None` if the template does not exist.
    pub(super) async fn create(
        &self,
        body: &Value,
        idempotency_key: &str,
    ) -> Result<Option<SandboxInfo>> {
        self.create_interval.lock().await.tick().await;
        let versioned = self
            .request(Method::POST, &["v2", "sandboxes"])
            .header("idempotency-key", idempotency_key);
        // Without `secure`, the unversioned route issues no token for envd.
        let mut secured = body.clone();
        secured["secure"] = true.into();
        let unversioned = self.request(Method::POST, &["sandboxes"]);
        self.send_either(versioned.json(body), unversioned.json(&secured)).await
    }

    pub(super) async fn get(&self, id: &str) -> Result<Option<SandboxInfo>> {
        fetch(self.request(Method::GET, &["sandboxes", id])).await
    }

    /// Resumes the sandbox if it is paused, so this must not be used to check a sandbox's state.
    pub(super) async fn connect(&self, id: &str, timeout: u64) -> Result<Option<SandboxInfo>> {
        let post = |path| self.request(Method::POST, path).json(&json!({"timeout": timeout}));
        let path = ["v2", "sandboxes", id, "connect"];
        self.send_either(post(&path[..]), post(&path[1..])).await
    }

    /// Sends the form of a request that the server has. Until that is known, the unversioned form
    /// follows any refusal that could mean a missing route. A refused request has had no effect.
    async fn send_either(
        &self,
        versioned: RequestBuilder,
        unversioned: RequestBuilder,
    ) -> Result<Option<SandboxInfo>> {
        let known = self.routes.get().copied();
        let may_lack_route = |failure: &RequestError| {
            failure.status.is_some_and(|status| matches!(status.as_u16(), 400 | 404 | 405))
        };
        let (routes, outcome) = match known {
            Some(Routes::Unversioned) => (Routes::Unversioned, send(unversioned).await),
            _ => match send(versioned).await {
                Err(failure) if known.is_none() && may_lack_route(&failure) => {
                    (Routes::Unversioned, send(unversioned).await)
                }
                outcome => (Routes::Versioned, outcome),
            },
        };
        let Some(response) = if_found(outcome)? else { return Ok(None) };
        self.routes.get_or_init(|| routes);
        http::json(response).await
    }

    /// Lists the sandboxes that have all of `labels`. The labels must not contain characters that
    /// need escaping, because E2B unescapes them three times.
    pub(super) async fn list(&self, labels: &[(&str, &str)]) -> Result<Vec<SandboxInfo>> {
        let metadata =
            Vec::from_iter(labels.iter().map(|(name, value)| format!("{name}={value}"))).join("&");
        let (mut all, mut next) = (Vec::new(), None::<String>);
        loop {
            let query = [
                ("metadata", Some(&*metadata)),
                ("state", Some("running,paused")),
                ("nextToken", next.as_deref()),
            ];
            let page = send(self.request(Method::GET, &["v2", "sandboxes"]).query(&query)).await?;
            next = page
                .headers()
                .get("x-next-token")
                .and_then(|token| token.to_str().ok())
                .map(String::from);
            all.extend(http::json::<Vec<SandboxInfo>>(page).await?);
            if next.as_ref().is_none_or(String::is_empty) {
                return Ok(all);
            }
        }
    }

    pub(super) async fn kill(&self, id: &str) -> Result<()> {
        if_found(send(self.request(Method::DELETE, &["sandboxes", id])).await).map(drop)
    }

    /// E2B silently reduces the timeout to the longest run that the plan allows.
    pub(super) async fn set_timeout(&self, id: &str, timeout: u64) -> Result<()> {
        send(
            self.request(Method::POST, &["sandboxes", id, "timeout"])
                .json(&json!({"timeout": timeout})),
        )
        .await?;
        Ok(())
    }

    pub(super) async fn pause(&self, id: &str) -> Result<()> {
        send(self.request(Method::POST, &["sandboxes", id, "pause"]).json(&json!({}))).await?;
        Ok(())
    }

    /// Takes a snapshot called `name`. Returns E2B's id for the snapshot, which works as a template
    /// id, or `None` if the sandbox is not running.
    pub(super) async fn snapshot(
        &self,
        id: &str,
        name: &str,
        idempotency_key: &str,
    ) -> Result<Option<String>> {
        let request = self
            .request(Method::POST, &["sandboxes", id, "snapshots"])
            .header("idempotency-key", idempotency_key);
        let taken = fetch::<SnapshotInfo>(request.json(&json!({"name": name}))).await?;
        Ok(taken.map(|snapshot| snapshot.id))
    }

    /// Returns E2B's id for the newest snapshot of a sandbox, among those that still exist.
    pub(super) async fn newest_snapshot(&self, id: &str) -> Result<Option<String>> {
        let request = self.request(Method::GET, &["snapshots"]).query(&[("sandboxID", id)]);
        let newest_first = fetch::<Vec<SnapshotInfo>>(request).await?.unwrap_or_default();
        Ok(newest_first.into_iter().next().map(|snapshot| snapshot.id))
    }

    /// Looks up a template's id. A bare name is found as soon as a build has been registered, and
    /// `NAME:TAG` only once a build with that tag is ready.
    pub(super) async fn template_id(&self, name: &str) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Alias {
            #[serde(rename = "templateID")]
            id: String,
        }
        let alias = fetch::<Alias>(self.request(Method::GET, &["templates", "aliases", name]));
        Ok(alias.await?.map(|alias| alias.id))
    }

    /// Returns the build of the template `name` that was registered last, whatever its status.
    pub(super) async fn newest_build(&self, name: &str) -> Result<Option<Build>> {
        #[derive(Deserialize)]
        struct Template {
            /// Newest first.
            builds: Vec<Build>,
        }
        let Some(template) = self.template_id(name).await? else { return Ok(None) };
        let found = fetch::<Template>(self.request(Method::GET, &["templates", &template])).await?;
        let newest = found.and_then(|found| found.builds.into_iter().next());
        Ok(newest.map(|build| Build { template, ..build }))
    }

    pub(super) async fn delete_template(&self, name: &str) -> Result<()> {
        match send(self.request(Method::DELETE, &["templates", name])).await {
            // E2B answers with 400 while any sandbox that was started from the template still
            // exists.
            Err(RequestError { status: Some(StatusCode::BAD_REQUEST), error }) => {
                Err(BackendError::retryable(error))
            }
            other => if_found(other).map(drop),
        }
    }
}

/// Returns `None` for a 404.
async fn fetch<T: DeserializeOwned>(request: RequestBuilder) -> Result<Option<T>> {
    match if_found(send(request).await)? {
        Some(response) => http::json(response).await,
        None => Ok(None),
    }
}
