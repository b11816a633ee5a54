//! A proxy that adds the limits, delays and faults of hosted E2B to the replies of a sandgate.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use axum::{
    Json,
    body::{Body, Bytes, to_bytes},
    extract::{Request, State},
    http::{HeaderMap, Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use hyper_util::rt::TokioIo;
use tokio_util::sync::CancellationToken;

use crate::{Client, Value, json};

/// How long a new sandbox is missing from lists.
const LIST_LAG: Duration = Duration::from_secs(2);

/// Shared by all tests of a suite, so that the faults hit different requests in each test.
static API_REQUESTS: AtomicU64 = AtomicU64::new(0);
static CREATES: AtomicU64 = AtomicU64::new(0);

/// Tests set the public fields to choose limits and faults.
pub struct E2bProxy {
    upstream: Client,
    /// If set, some requests are throttled and some replies to a create are lost.
    pub flaky: AtomicBool,
    pub loses_next_create: AtomicBool,
    pub honours_idempotency_keys: AtomicBool,
    pub fails_builds: AtomicBool,
    /// If set, a snapshot is taken but its request gets no reply.
    pub holds_snapshot_replies: AtomicBool,
    pub max_sandboxes: AtomicU64,
    pub max_run_s: AtomicU64,
    /// Every request so far, with the first 64 KiB of its body.
    pub requests: Mutex<Vec<RecordedRequest>>,
    sandboxes: Mutex<HashMap<String, Sandbox>>,
}

#[derive(Clone, Debug)]
pub struct RecordedRequest {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
}

struct Sandbox {
    template: String,
    created: Instant,
    run_started: Instant,
    links: CancellationToken,
    uploaded_files: HashSet<String>,
}

impl E2bProxy {
    pub(super) fn new(upstream: &str) -> Self {
        Self {
            upstream: Client::new(upstream),
            flaky: true.into(),
            loses_next_create: false.into(),
            honours_idempotency_keys: true.into(),
            fails_builds: false.into(),
            holds_snapshot_replies: false.into(),
            max_sandboxes: 1000.into(),
            max_run_s: 86_400.into(),
            requests: Mutex::default(),
            sandboxes: Mutex::default(),
        }
    }

    /// Closes the WebSockets to the sandbox `only`, or to every sandbox.
    pub fn drop_links(&self, only: Option<&str>) {
        let mut sandboxes = self.sandboxes.lock().unwrap();
        for (_, sandbox) in
            sandboxes.iter_mut().filter(|(id, _)| only.is_none_or(|only| only == *id))
        {
            std::mem::take(&mut sandbox.links).cancel();
        }
    }

    fn with_sandbox<T>(&self, id: &str, change: impl FnOnce(&mut Sandbox) -> T) -> Option<T> {
        self.sandboxes.lock().unwrap().get_mut(id).map(change)
    }

    async fn forward(&self, request: &RecordedRequest) -> reqwest::Response {
        let mut headers = request.headers.clone();
        headers.remove(header::HOST);
        headers.remove(header::CONTENT_LENGTH);
        let forwarded = self.upstream.request(request.method.clone(), &request.uri.to_string());
        forwarded.headers(headers).body(request.body.clone()).send().await.unwrap()
    }

    async fn create(&self, mut request: RecordedRequest, body: &Value) -> Response {
        if body["timeout"].as_u64() > Some(self.max_run_s.load(Relaxed)) {
            return error_reply(400, "Timeout cannot be greater than the plan's limit");
        }
        if self.sandboxes.lock().unwrap().len() as u64 >= self.max_sandboxes.load(Relaxed) {
            return error_reply(429, "You have reached the maximum number of concurrent sandboxes");
        }
        if !self.honours_idempotency_keys.load(Relaxed) {
            request.headers.remove("idempotency-key");
        }
        // Sets these apart from the sandboxes in which the upstream gateway builds templates.
        request.headers.insert("x-experiment-id", "customer".parse().unwrap());
        let reply = self.forward(&request).await;
        if !reply.status().is_success() {
            return relay(reply);
        }
        let (made, now) = (reply.json::<Value>().await.unwrap(), Instant::now());
        let template = body["templateID"].as_str().unwrap().to_owned();
        let sandbox = Sandbox {
            template,
            created: now,
            run_started: now,
            links: Default::default(),
            uploaded_files: HashSet::new(),
        };
        self.sandboxes
            .lock()
            .unwrap()
            .entry(made["sandboxID"].as_str().unwrap().into())
            .or_insert(sandbox);
        let unlucky = self.flaky.load(Relaxed) && CREATES.fetch_add(1, Relaxed) % 4 == 1;
        match unlucky || self.loses_next_create.swap(false, Relaxed) {
            true => (StatusCode::GATEWAY_TIMEOUT, "upstream request timeout").into_response(),
            false => (StatusCode::CREATED, Json(made)).into_response(),
        }
    }

    async fn list(&self, request: &RecordedRequest) -> Response {
        let reply = self.forward(request).await;
        let next =
            reply.headers().get("x-next-token").map(|token| [("x-next-token", token.clone())]);
        let mut listed: Vec<Value> = reply.json().await.unwrap();
        let is_listed = |sandbox: &mut Sandbox| sandbox.created.elapsed() > LIST_LAG;
        listed.retain(|item| {
            self.with_sandbox(item["sandboxID"].as_str().unwrap(), is_listed) == Some(true)
        });
        (next, Json(listed)).into_response()
    }

    async fn api(&self, mut request: RecordedRequest) -> Response {
        match API_REQUESTS.fetch_add(1, Relaxed) % 23 {
            _ if !self.flaky.load(Relaxed) => {}
            3 => {
                return ([(header::RETRY_AFTER, "1")], error_reply(429, "Rate limit exceeded"))
                    .into_response();
            }
            9 | 16 => return (StatusCode::TOO_MANY_REQUESTS, "<html>429</html>").into_response(),
            _ => {}
        }
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let path = request.uri.path().replace("%3A", ":");
        match (request.method.as_str(), &Vec::from_iter(path.split('/').skip(1))[..]) {
            ("POST", ["v2", "sandboxes"]) => return self.create(request, &body).await,
            ("GET", ["v2", "sandboxes"]) => return self.list(&request).await,
            ("POST", ["sandboxes", id, "timeout"]) => {
                let ran = self
                    .with_sandbox(id, |sandbox| sandbox.run_started.elapsed().as_secs_f64())
                    .unwrap_or_default();
                let left = (self.max_run_s.load(Relaxed) as f64 - ran).max(0.01);
                request.body = json!({"timeout": body["timeout"].as_f64().unwrap().min(left)})
                    .to_string()
                    .into();
            }
            ("POST", ["sandboxes", id, action @ ("pause" | "snapshots")]) => {
                let reply = self.forward(&request).await;
                self.drop_links(Some(id));
                if *action == "snapshots" && self.holds_snapshot_replies.load(Relaxed) {
                    std::future::pending::<()>().await;
                }
                return relay(reply);
            }
            ("POST", ["v2", "sandboxes", id, "connect"]) => {
                self.with_sandbox(id, |sandbox| sandbox.run_started = Instant::now());
            }
            ("DELETE", ["sandboxes", id]) => drop(self.sandboxes.lock().unwrap().remove(*id)),
            ("DELETE", ["templates", name])
                if self.sandboxes.lock().unwrap().values().any(|made| made.template == *name) =>
            {
                return error_reply(400, "cannot delete a template that sandboxes use");
            }
            ("GET", ["templates", _, "builds", _, "status"]) if self.fails_builds.load(Relaxed) => {
                let reason = json!({"message": "unsupported base image: no /etc/os-release"});
                return Json(
                    json!({"status": "error", "logs": [], "logEntries": [], "reason": reason}),
                )
                .into_response();
            }
            _ => {}
        }
        relay(self.forward(&request).await)
    }

    /// The kernel's `protected_regular` stops envd from opening a user's file in a sticky folder.
    fn refuses_upload(&self, id: &str, request: &RecordedRequest) -> bool {
        let query = request.uri.query().unwrap_or_default();
        let is_in_tmp = request.method == Method::POST
            && request.uri.path() == "/files"
            && query.contains("path=%2Ftmp%2F");
        is_in_tmp
            && self.with_sandbox(id, |sandbox| !sandbox.uploaded_files.insert(query.to_owned()))
                == Some(true)
    }
}

pub(super) async fn handle(State(proxy): State<Arc<E2bProxy>>, mut request: Request) -> Response {
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let request = RecordedRequest {
        method: head.method,
        uri: head.uri,
        headers: head.headers,
        body: to_bytes(body, usize::MAX).await.unwrap(),
    };
    proxy.requests.lock().unwrap().push(RecordedRequest {
        body: Bytes::copy_from_slice(&request.body[..request.body.len().min(1 << 16)]),
        ..request.clone()
    });

    let Some(id) = request.headers.get("e2b-sandbox-id").map(|id| id.to_str().unwrap()) else {
        return proxy.api(request).await;
    };
    if proxy.refuses_upload(id, &request) {
        return error_reply(500, "error opening file: permission denied");
    }
    let reply = proxy.forward(&request).await;
    if reply.status() != StatusCode::SWITCHING_PROTOCOLS {
        return relay(reply);
    }
    let accepted = (reply.status(), reply.headers().clone()).into_response();
    let links = proxy.with_sandbox(id, |sandbox| sandbox.links.clone()).unwrap_or_default();
    tokio::spawn(links.run_until_cancelled_owned(async move {
        let (mut near, mut far) = (TokioIo::new(upgrade.await.ok()?), reply.upgrade().await.ok()?);
        tokio::io::copy_bidirectional_with_sizes(&mut near, &mut far, 1 << 17, 1 << 17).await.ok()
    }));
    accepted
}

fn relay(reply: reqwest::Response) -> Response {
    (reply.status(), reply.headers().clone(), Body::from_stream(reply.bytes_stream()))
        .into_response()
}

fn error_reply(code: u16, message: &str) -> Response {
    (StatusCode::from_u16(code).unwrap(), Json(json!({"code": code, "message": message})))
        .into_response()
}
