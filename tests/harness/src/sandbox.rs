//! One sandbox, through `/v1`.

use reqwest::{Method, RequestBuilder};
use serde::Deserialize;

use crate::{Client, Reply, Value, eventually, json};

#[derive(Clone)]
pub struct Sandbox {
    pub id: String,
    pub client: Client,
}

#[derive(Debug, Deserialize)]
pub struct Output {
    pub stdout: String,
    pub stderr: String,
    pub exit_code: Option<i32>,
    pub ended: String,
    pub truncated: bool,
    pub shell_replaced: bool,
}

impl Sandbox {
    /// `rest` is what follows the id, such as `/pause`.
    pub fn path(&self, rest: &str) -> String {
        format!("/v1/sandboxes/{}{rest}", self.id)
    }

    pub fn request(&self, method: Method, rest: &str) -> RequestBuilder {
        self.client.request(method, &self.path(rest))
    }

    pub async fn get(&self, rest: &str) -> Reply {
        self.client.get(&self.path(rest)).await
    }

    pub async fn post(&self, rest: &str, body: Value) -> Reply {
        self.client.post(&self.path(rest), body).await
    }

    pub async fn status(&self) -> Value {
        self.get("").await.ok()
    }

    pub async fn stop(&self) -> Value {
        self.client.delete(&self.path("")).await.ok()
    }

    /// Makes `N` running copies.
    pub async fn fork<const N: usize>(&self) -> [Self; N] {
        let forked = self.post("/fork", json!({"count": N})).await.ok();
        std::array::from_fn(|index| self.client.attach(&forked["sandboxes"][index]["id"]))
    }

    /// Waits until the sandbox has ended, and returns its status.
    pub async fn ended(&self) -> Value {
        eventually("the sandbox ended", async || !self.status().await["ended_at"].is_null()).await;
        self.status().await
    }

    pub async fn exec(&self, body: Value) -> Output {
        serde_json::from_value(self.post("/exec", body).await.ok()).unwrap()
    }

    pub async fn run(&self, command: &str) -> Output {
        self.exec(json!({"command": command})).await
    }

    pub async fn run_in(&self, session: &str, command: &str) -> Output {
        self.exec(json!({"command": command, "session": session})).await
    }

    /// The trimmed output of a command that must succeed.
    pub async fn sh(&self, command: &str) -> String {
        self.run(command).await.success().to_owned()
    }

    pub async fn write(&self, path: &str, content: impl Into<reqwest::Body>) -> Reply {
        Reply::to(self.request(Method::PUT, "/files").query(&[("path", path)]).body(content)).await
    }

    pub async fn read(&self, path: &str) -> Reply {
        Reply::to(self.request(Method::GET, "/files").query(&[("path", path)])).await
    }
}

impl Output {
    /// Asserts that the command exited with 0, and returns its trimmed output.
    #[track_caller]
    pub fn success(&self) -> &str {
        assert_eq!(self.exit_code, Some(0), "{self:?}");
        self.stdout.trim()
    }
}
