//! A proxy that adds the limits, delays and faults of hosted E2B to the replies of a sandgate.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed},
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
use jiff::{SignedDuration, Timestamp};
use tokio_util::sync::CancellationToken;

use super::{builds::Build, saved_state::SavedState};
use crate::{Client, Value, json};

/// How long a new sandbox is missing from lists.
const LIST_LAG: Duration = Duration::from_secs(2);

/// Shared by all tests of a suite, so that the faults hit different requests in each test.
static API_REQUESTS: AtomicU64 = AtomicU64::new(0);
static CREATES: AtomicU64 = AtomicU64::new(0);

/// Tests set the public fields to choose limits and faults.
pub struct E2bProxy {
    pub(super) upstream: Client,
    /// If set, some requests are throttled, some replies to a create are lost, and the first list of
    /// snapshots fails.
    pub flaky: AtomicBool,
    has_failed_a_list: AtomicBool,
    pub loses_next_create: AtomicBool,
    pub honours_idempotency_keys: AtomicBool,
    pub fails_builds: AtomicBool,
    /// If set, a build that has been started makes no progress.
    pub holds_builds: AtomicBool,
    /// If set, the next pause ends the sandbox without saving its state.
    pub fails_next_pause: AtomicBool,
    /// If set, create and connect have no `/v2` routes, as on the open-source server.
    pub is_self_hosted: AtomicBool,
    /// How far ahead the clock is that dates runs, saved states and builds.
    pub clock_skew_s: AtomicI64,
    /// How often a sandbox that had ended was asked to resume. E2B would restore its old state.
    pub stale_resumes: AtomicU64,
    /// If set, a snapshot is taken but its request gets no reply.
    pub holds_snapshot_replies: AtomicBool,
    pub max_sandboxes: AtomicU64,
    pub max_run_s: AtomicU64,
    /// Every request so far, with the first 64 KiB of its body.
    pub requests: Mutex<Vec<RecordedRequest>>,
    sandboxes: Mutex<HashMap<String, Sandbox>>,
    /// Each template's builds, oldest first.
    pub(super) builds: tokio::sync::Mutex<HashMap<String, Vec<Build>>>,
}

#[derive(Clone, Debug)]
pub struct RecordedRequest {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub(super) struct Sandbox {
    template: String,
    created: Instant,
    pub run_started: Timestamp,
    pub is_paused: bool,
    pub saved: Option<SavedState>,
    links: CancellationToken,
    uploaded_files: HashSet<String>,
}

impl E2bProxy {
    pub(super) fn new(upstream: &str) -> Self {
        Self {
            upstream: Client::new(upstream),
            flaky: true.into(),
            has_failed_a_list: false.into(),
            loses_next_create: false.into(),
            honours_idempotency_keys: true.into(),
            fails_builds: false.into(),
            holds_builds: false.into(),
            fails_next_pause: false.into(),
            is_self_hosted: false.into(),
            clock_skew_s: 0.into(),
            stale_resumes: 0.into(),
            builds: Default::default(),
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

    pub(super) fn now(&self) -> Timestamp {
        Timestamp::now() + SignedDuration::from_secs(self.clock_skew_s.load(Relaxed))
    }

    pub(super) fn with_sandbox<T>(
        &self,
        id: &str,
        change: impl FnOnce(&mut Sandbox) -> T,
    ) -> Option<T> {
        self.sandboxes.lock().unwrap().get_mut(id).map(change)
    }

    pub(super) async fn forward(&self, request: &RecordedRequest) -> reqwest::Response {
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
        if self.lacks_ready_build(body["templateID"].as_str().unwrap()).await {
            return error_reply(404, "template not found");
        }
        let is_versioned = request.uri.path().starts_with("/v2");
        if !is_versioned && body["secure"] != true && body["network"]["allowPublicTraffic"] == false
        {
            return error_reply(400, "a sandbox without public access needs the 'secure' flag");
        }
        if !is_versioned || !self.honours_idempotency_keys.load(Relaxed) {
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
            run_started: self.now(),
            is_paused: false,
            saved: None,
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
            _ if request.uri.path() == "/snapshots"
                && !self.has_failed_a_list.swap(true, Relaxed) =>
            {
                return error_reply(500, "Internal server error");
            }
            _ => {}
        }
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let path = request.uri.path().replace("%3A", ":");
        match (request.method.as_str(), &Vec::from_iter(path.split('/').skip(1))[..]) {
            ("POST", ["v2", "sandboxes", ..]) if self.is_self_hosted.load(Relaxed) => {
                return error_reply(404, "no matching operation was found");
            }
            ("POST", ["v2", "sandboxes"] | ["sandboxes"]) => {
                return self.create(request, &body).await;
            }
            ("GET", ["v2", "sandboxes"]) => return self.list(&request).await,
            ("POST", ["sandboxes", id, "timeout"]) => {
                let ran = self
                    .with_sandbox(id, |sandbox| {
                        self.now().duration_since(sandbox.run_started).as_secs_f64()
                    })
                    .unwrap_or_default();
                let left = (self.max_run_s.load(Relaxed) as f64 - ran).max(0.01);
                request.body = json!({"timeout": body["timeout"].as_f64().unwrap().min(left)})
                    .to_string()
                    .into();
            }
            ("GET", ["sandboxes", id]) => return self.describe(id, &request).await,
            ("POST", ["sandboxes", id, "pause"]) => return self.pause(id, &request).await,
            ("POST", ["sandboxes", id, "snapshots"]) => return self.snapshot(id, &request).await,
            ("POST", ["v2", "sandboxes", id, "connect"] | ["sandboxes", id, "connect"]) => {
                return self.connect(id, &request).await;
            }
            ("DELETE", ["sandboxes", id]) => drop(self.sandboxes.lock().unwrap().remove(*id)),
            ("DELETE", ["templates", name])
                if self.sandboxes.lock().unwrap().values().any(|made| made.template == *name) =>
            {
                return error_reply(400, "cannot delete a template that sandboxes use");
            }
            ("DELETE", ["templates", name]) => {
                self.builds.lock().await.remove(name.split(':').next().unwrap());
            }
            ("POST", ["v3", "templates"]) => return self.register_build(&request).await,
            ("POST", ["v2", "templates", name, "builds", id]) => {
                return self.start_build(name, id, request).await;
            }
            ("GET", ["templates", name, "builds", id, "status"]) => {
                return self.build_status(name, id, &request).await;
            }
            ("GET", ["templates", "aliases", name]) => return self.alias(name, &request).await,
            ("GET", ["templates", name]) => return self.list_builds(name).await,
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

pub(super) fn relay(reply: reqwest::Response) -> Response {
    (reply.status(), reply.headers().clone(), Body::from_stream(reply.bytes_stream()))
        .into_response()
}

pub(super) fn error_reply(code: u16, message: &str) -> Response {
    (StatusCode::from_u16(code).unwrap(), Json(json!({"code": code, "message": message})))
        .into_response()
}
