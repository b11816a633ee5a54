//! E2B's control API, for sandboxes and snapshots.

use std::{collections::BTreeMap, num::NonZeroU32, time::Duration};

use jiff::Timestamp;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::Deserialize;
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
        Self { endpoint, key, create_interval: interval.into() }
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
        let request = self
            .request(Method::POST, &["v2", "sandboxes"])
            .header("idempotency-key", idempotency_key);
        fetch_info(request.json(body)).await
    }

    pub(super) async fn get(&self, id: &str) -> Result<Option<SandboxInfo>> {
        fetch_info(self.request(Method::GET, &["sandboxes", id])).await
    }

    /// Resumes the sandbox if it is paused, so this must not be used to check a sandbox's state.
    pub(super) async fn connect(&self, id: &str, timeout: u64) -> Result<Option<SandboxInfo>> {
        fetch_info(
            self.request(Method::POST, &["v2", "sandboxes", id, "connect"])
                .json(&json!({"timeout": timeout})),
        )
        .await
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
        match send(self.request(Method::POST, &["sandboxes", id, "pause"]).json(&json!({}))).await {
            Ok(_) => Ok(()),
            // The sandbox was already paused, or the request succeeded and its response was lost.
            Err(_) if self.get(id).await?.is_some_and(|info| info.is_paused()) => Ok(()),
            Err(failure) => Err(failure.into()),
        }
    }

    /// Takes a snapshot called `name`. Returns E2B's id for the snapshot, which works as a template id.
    pub(super) async fn snapshot(
        &self,
        id: &str,
        name: &str,
        idempotency_key: &str,
    ) -> Result<String> {
        #[derive(Deserialize)]
        struct SnapshotInfo {
            #[serde(rename = "snapshotID")]
            id: String,
        }
        let request = self
            .request(Method::POST, &["sandboxes", id, "snapshots"])
            .header("idempotency-key", idempotency_key);
        Ok(http::json::<SnapshotInfo>(send(request.json(&json!({"name": name}))).await?).await?.id)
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

async fn fetch_info(request: RequestBuilder) -> Result<Option<SandboxInfo>> {
    match if_found(send(request).await)? {
        Some(response) => http::json(response).await,
        None => Ok(None),
    }
}
