//! Template builds as E2B's server handles them. A template's name exists from its first
//! registration on, and a template has at most one build waiting and one running.

use std::sync::atomic::Ordering::Relaxed;

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use jiff::Timestamp;

use super::proxy::{E2bProxy, RecordedRequest, error_reply, relay};
use crate::{Value, json};

#[derive(Clone)]
pub(super) struct Build {
    id: String,
    created_at: Timestamp,
    status: &'static str,
    reason: String,
    /// The request that started the build, until it has been passed to the upstream gateway.
    start: Option<RecordedRequest>,
}

impl Build {
    fn new(id: &str, status: &'static str, created_at: Timestamp) -> Self {
        Self { id: id.to_owned(), created_at, status, reason: String::new(), start: None }
    }

    pub(super) fn of_snapshot(saved_at: Timestamp) -> Self {
        Self::new("snapshot", "ready", saved_at)
    }

    fn fail(&mut self, reason: &str) {
        (self.status, self.reason) = ("error", reason.to_owned());
    }
}

impl E2bProxy {
    /// Brings the template's builds up to date and returns them. Returns `None` for a template that
    /// was not made through this proxy.
    async fn builds_of(&self, name: &str) -> Option<Vec<Build>> {
        let name = name.split(':').next().unwrap();
        let mut templates = self.builds.lock().await;
        let builds = templates.get_mut(name)?;
        let running = builds.iter_mut().find(|build| build.status == "building");
        if let Some(build) = running.filter(|_| !self.holds_builds.load(Relaxed)) {
            if let Some(start) = &build.start {
                self.forward(start).await;
                build.start = None;
            }
            let path = format!("/templates/{name}/builds/{}/status", build.id);
            let upstream = self.upstream.get(&path).await.ok();
            match upstream["status"].as_str().unwrap() {
                "ready" => build.status = "ready",
                "error" => build.fail(upstream["reason"]["message"].as_str().unwrap()),
                _ => {}
            }
        }
        Some(builds.clone())
    }

    pub(super) async fn lacks_ready_build(&self, name: &str) -> bool {
        let builds = self.builds_of(name).await;
        builds.is_some_and(|builds| builds.iter().all(|build| build.status != "ready"))
    }

    pub(super) async fn register_build(&self, request: &RecordedRequest) -> Response {
        let reply = self.forward(request).await;
        if !reply.status().is_success() {
            return relay(reply);
        }
        let ids: Value = reply.json().await.unwrap();
        let mut templates = self.builds.lock().await;
        let builds = templates.entry(ids["templateID"].as_str().unwrap().to_owned()).or_default();
        for earlier in builds.iter_mut().filter(|build| build.status == "waiting") {
            earlier.fail("The build was canceled because a newer one was registered.");
        }
        builds.push(Build::new(ids["buildID"].as_str().unwrap(), "waiting", self.now()));
        (StatusCode::ACCEPTED, Json(ids)).into_response()
    }

    /// E2B cancels the running build before it checks that the new build may start.
    pub(super) async fn start_build(
        &self,
        name: &str,
        id: &str,
        start: RecordedRequest,
    ) -> Response {
        let mut templates = self.builds.lock().await;
        let Some(builds) = templates.get_mut(name) else { return error_reply(404, "no template") };
        for other in builds.iter_mut().filter(|it| it.status == "building" && it.id != id) {
            other.fail("build was cancelled");
        }
        let Some(build) = builds.iter_mut().find(|it| it.id == id && it.status == "waiting") else {
            return error_reply(400, "build is not in waiting state");
        };
        (build.status, build.start) = ("building", Some(start));
        if self.fails_builds.load(Relaxed) {
            build.fail("unsupported base image: no /etc/os-release");
        }
        StatusCode::ACCEPTED.into_response()
    }

    pub(super) async fn build_status(
        &self,
        name: &str,
        id: &str,
        request: &RecordedRequest,
    ) -> Response {
        let builds = self.builds_of(name).await.unwrap_or_default();
        let Some(build) = builds.iter().find(|build| build.id == id) else {
            return error_reply(404, "no build");
        };
        let mut status: Value = self.forward(request).await.json().await.unwrap();
        status["status"] = json!(build.status);
        if build.status == "error" {
            status["reason"] = json!({"message": build.reason});
        }
        Json(status).into_response()
    }

    /// Only a name with a tag needs a build that is ready.
    pub(super) async fn alias(&self, name: &str, request: &RecordedRequest) -> Response {
        if self.builds_of(name).await.is_none() {
            // The upstream gateway's image aliases act as templates, but take no tag.
            let uri = request.uri.path().replace("%3A", ":").replace(":default", "");
            let untagged = RecordedRequest { uri: uri.parse().unwrap(), ..request.clone() };
            return relay(self.forward(&untagged).await);
        }
        if name.contains(':') && self.lacks_ready_build(name).await {
            return error_reply(404, "the template has no such tag");
        }
        Json(json!({"templateID": name.split(':').next(), "public": false})).into_response()
    }

    pub(super) async fn list_builds(&self, name: &str) -> Response {
        let Some(builds) = self.builds_of(name).await else {
            return error_reply(404, "no template");
        };
        let describe = |build: &Build| {
            let created_at = build.created_at.to_string();
            json!({"buildID": build.id, "status": build.status, "createdAt": created_at})
        };
        let newest_first = Vec::from_iter(builds.iter().rev().map(describe));
        Json(json!({"templateID": name, "builds": newest_first})).into_response()
    }
}
