//! HTTP calls to a gateway.

use std::{fmt, time::Duration};

use reqwest::{Method, RequestBuilder, header::HeaderMap};

use crate::{Sandbox, Value, eventually, image, json};

#[derive(Clone)]
pub struct Client {
    pub url: String,
    key: Option<String>,
    http: reqwest::Client,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub bytes: Vec<u8>,
}

impl Client {
    pub fn new(url: &str) -> Self {
        Self::trusting(url, None)
    }

    pub fn trusting(url: &str, certificate: Option<reqwest::Certificate>) -> Self {
        #[expect(deprecated, reason = "kube and sqlx are built on ring")]
        rustls::crypto::ring::default_provider().install_default().ok();
        // Reading the system's certificates would take longer than most tests.
        let http = reqwest::Client::builder()
            // A kept connection would be stale after a restart of the gateway.
            .pool_max_idle_per_host(0)
            .no_proxy()
            .tls_certs_only(certificate)
            .timeout(Duration::from_secs(300));
        Self { url: url.to_owned(), key: None, http: http.build().unwrap() }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: Some(key.to_owned()), ..self.clone() }
    }

    /// Builds a request with this client's key. Send it with [`Reply::to`].
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        self.key.iter().fold(request, RequestBuilder::bearer_auth)
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::to(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        Reply::to(self.request(Method::POST, path).json(&body)).await
    }

    pub async fn put(&self, path: &str, body: Value) -> Reply {
        Reply::to(self.request(Method::PUT, path).json(&body)).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        Reply::to(self.request(Method::DELETE, path)).await
    }

    pub async fn sandbox(&self) -> Sandbox {
        self.sandbox_with(json!({})).await
    }

    /// `fields` are those of `POST /v1/sandboxes`, where the image may be left out.
    pub async fn sandbox_with(&self, mut fields: Value) -> Sandbox {
        if fields["image"].is_null() && fields["snapshot"].is_null() {
            fields["image"] = image().into();
        }
        self.attach(&self.post("/v1/sandboxes", fields).await.ok()["id"])
    }

    /// Builds a template from the image `host` through the E2B dialect, and waits until it is ready.
    pub async fn build_template(&self, name: &str, steps: Value) {
        let added = self.post("/v3/templates", json!({"name": name})).await.ok();
        let build = format!("/templates/{name}/builds/{}", added["buildID"].as_str().unwrap());
        self.post(&format!("/v2{build}"), json!({"fromImage": "host", "steps": steps})).await.ok();
        eventually("the template is ready", async || {
            let status = self.get(&format!("{build}/status")).await.ok();
            assert_ne!(status["status"], "error", "{status}");
            status["status"] == "ready"
        })
        .await;
    }

    pub fn attach(&self, id: &Value) -> Sandbox {
        Sandbox { id: id.as_str().expect("an id").to_owned(), client: self.clone() }
    }
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, bytes: response.bytes().await.unwrap().into() }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    /// Null if the body is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.bytes).unwrap_or_default()
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!((200..300).contains(&self.status), "expected success, got {self:?}");
        self.json()
    }

    /// Asserts that the reply is an error with this status and code, and returns its `detail`.
    #[track_caller]
    pub fn problem(&self, status: u16, code: &str) -> String {
        let problem = self.json();
        assert!(
            self.status == status && problem["code"] == code,
            "expected {status} {code}, got {self:?}"
        );
        problem["detail"].as_str().unwrap().to_owned()
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:.2000}", self.status, self.text())
    }
}
