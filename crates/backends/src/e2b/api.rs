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

use super::http::{self, Endpoint, Fault, found, send};
use crate::{BackendError, error::Result};

pub(super) struct Api {
    endpoint: Endpoint,
    key: String,
    create_pace: Mutex<Interval>,
}

/// What create, connect, get and list say of a sandbox. Each gives a part of it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Remote {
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

impl Remote {
    pub(super) fn is_paused(&self) -> bool {
        self.state.as_deref() == Some("paused")
    }
}

impl Api {
    pub(super) fn new(endpoint: Endpoint, key: String, creates_per_second: NonZeroU32) -> Self {
        let mut pace = tokio::time::interval(
            (Duration::from_secs(1) / creates_per_second.get()).max(Duration::from_micros(1)),
        );
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { endpoint, key, create_pace: pace.into() }
    }

    pub(super) fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.endpoint
            .request(method, path)
            .header("x-api-key", &self.key)
            .timeout(http::REQUEST_TIMEOUT)
    }

    /// `None` if there is no such template.
    pub(super) async fn create(
        &self,
        body: &Value,
        idempotency_key: &str,
    ) -> Result<Option<Remote>> {
        self.create_pace.lock().await.tick().await;
        let request = self
            .request(Method::POST, &["v2", "sandboxes"])
            .header("idempotency-key", idempotency_key);
        remote(request.json(body)).await
    }

    pub(super) async fn get(&self, id: &str) -> Result<Option<Remote>> {
        remote(self.request(Method::GET, &["sandboxes", id])).await
    }

    /// Wakes a paused sandbox, so it is no probe.
    pub(super) async fn connect(&self, id: &str, timeout: u64) -> Result<Option<Remote>> {
        remote(
            self.request(Method::POST, &["v2", "sandboxes", id, "connect"])
                .json(&json!({"timeout": timeout})),
        )
        .await
    }

    /// The labels must need no escaping, of which E2B would undo three rounds.
    pub(super) async fn list(&self, labels: &[(&str, &str)]) -> Result<Vec<Remote>> {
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
            all.extend(http::json::<Vec<Remote>>(page).await?);
            if next.as_ref().is_none_or(String::is_empty) {
                return Ok(all);
            }
        }
    }

    pub(super) async fn kill(&self, id: &str) -> Result<()> {
        found(send(self.request(Method::DELETE, &["sandboxes", id])).await).map(drop)
    }

    /// E2B cuts it to the plan's longest run, without saying so.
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
            // It was paused already, or only the answer was lost.
            Err(_) if self.get(id).await?.is_some_and(|remote| remote.is_paused()) => Ok(()),
            Err(fault) => Err(fault.into()),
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
        struct Taken {
            #[serde(rename = "snapshotID")]
            id: String,
        }
        let request = self
            .request(Method::POST, &["sandboxes", id, "snapshots"])
            .header("idempotency-key", idempotency_key);
        Ok(http::json::<Taken>(send(request.json(&json!({"name": name}))).await?).await?.id)
    }

    pub(super) async fn delete_template(&self, name: &str) -> Result<()> {
        match send(self.request(Method::DELETE, &["templates", name])).await {
            // So E2B answers for as long as a sandbox that came from it lives.
            Err(Fault { status: Some(StatusCode::BAD_REQUEST), error }) => {
                Err(BackendError::retryable(error))
            }
            other => found(other).map(drop),
        }
    }
}

async fn remote(request: RequestBuilder) -> Result<Option<Remote>> {
    match found(send(request).await)? {
        Some(response) => http::json(response).await,
        None => Ok(None),
    }
}
