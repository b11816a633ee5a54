//! Pauses and snapshots as E2B's server handles them. Both save the sandbox's state, only a delete
//! removes that state, and a sandbox that is not running is described by it, as paused.

use std::sync::atomic::Ordering::Relaxed;

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use jiff::Timestamp;

use super::{
    builds::Build,
    proxy::{E2bProxy, RecordedRequest, error_reply, relay},
};
use crate::{Value, json};

#[derive(Clone)]
pub(super) struct SavedState {
    /// The sandbox's description when it was saved.
    description: Value,
    saved_at: Timestamp,
    /// The start of the last run in which a save was attempted.
    run_started: Timestamp,
}

impl SavedState {
    fn describe(mut self) -> Json<Value> {
        self.description["state"] = json!("paused");
        self.description["startedAt"] = json!(self.run_started.to_string());
        self.description["endAt"] = json!(self.saved_at.to_string());
        Json(self.description)
    }
}

impl E2bProxy {
    /// Ends a sandbox as its timeout does, which leaves its saved state behind.
    pub async fn time_out(&self, id: &str) {
        self.upstream.delete(&format!("/sandboxes/{id}")).await;
        self.drop_links(Some(id));
    }

    fn saved_state(&self, id: &str) -> Option<SavedState> {
        self.with_sandbox(id, |sandbox| sandbox.saved.clone()).flatten()
    }

    /// What a save would record now. Returns `None` unless the sandbox is running.
    async fn current_state(&self, id: &str) -> Option<SavedState> {
        let description = self.upstream.get(&format!("/sandboxes/{id}")).await.json();
        let run_started = self.with_sandbox(id, |sandbox| sandbox.run_started)?;
        let is_running = description["state"] == "running";
        is_running.then(|| SavedState { description, saved_at: self.now(), run_started })
    }

    pub(super) async fn describe(&self, id: &str, request: &RecordedRequest) -> Response {
        if let Some(mut running) = self.current_state(id).await {
            running.description["startedAt"] = json!(running.run_started.to_string());
            return Json(running.description).into_response();
        }
        match self.saved_state(id) {
            Some(saved) => saved.describe().into_response(),
            None => relay(self.forward(request).await),
        }
    }

    pub(super) async fn pause(&self, id: &str, request: &RecordedRequest) -> Response {
        let Some(state) = self.current_state(id).await else {
            return match self.saved_state(id) {
                Some(_) => error_reply(409, "the sandbox is already paused"),
                None => error_reply(404, "the sandbox was not found"),
            };
        };
        if self.fails_next_pause.swap(false, Relaxed) {
            self.with_sandbox(id, |sandbox| {
                sandbox.saved.iter_mut().for_each(|saved| saved.run_started = state.run_started);
            });
            self.time_out(id).await;
            return error_reply(500, "Error pausing sandbox");
        }
        self.with_sandbox(id, |sandbox| (sandbox.saved, sandbox.is_paused) = (Some(state), true));
        let reply = self.forward(request).await;
        self.drop_links(Some(id));
        relay(reply)
    }

    pub(super) async fn snapshot(&self, id: &str, request: &RecordedRequest) -> Response {
        let Some(state) = self.current_state(id).await else {
            return error_reply(404, "the sandbox was not found");
        };
        let body: Value = serde_json::from_slice(&request.body).unwrap();
        // The snapshot's only build is the saved state itself, so the two have the same time.
        let name = body["name"].as_str().unwrap().to_owned();
        self.builds.lock().await.insert(name, vec![Build::of_snapshot(state.saved_at)]);
        self.with_sandbox(id, |sandbox| sandbox.saved = Some(state));
        let reply = self.forward(request).await;
        self.drop_links(Some(id));
        if self.holds_snapshot_replies.load(Relaxed) {
            std::future::pending::<()>().await;
        }
        relay(reply)
    }

    pub(super) async fn connect(&self, id: &str, request: &RecordedRequest) -> Response {
        self.with_sandbox(id, |sandbox| {
            if std::mem::take(&mut sandbox.is_paused) {
                sandbox.run_started = self.now();
            }
        });
        let reply = self.forward(request).await;
        match self.saved_state(id).filter(|_| reply.status() == StatusCode::NOT_FOUND) {
            Some(saved) => {
                self.stale_resumes.fetch_add(1, Relaxed);
                (StatusCode::CREATED, saved.describe()).into_response()
            }
            None => relay(reply),
        }
    }
}
