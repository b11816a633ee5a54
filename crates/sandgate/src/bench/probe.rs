//! The calls that are timed. Each reply is checked, so that no failure counts as a sample.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Bench;

/// Stops the sandboxes if the benchmark is killed before it can clean up.
const IDLE_TIMEOUT_S: u32 = 300;
const FILE: [(&str, &str); 1] = [("path", "/tmp/sandgate-bench")];

/// Each measure's times, in the order in which the measures were first taken.
pub(super) type Samples = Vec<(String, Vec<Duration>)>;

/// Makes and times one trial's calls to one backend.
pub(super) struct Probe<'a> {
    pub(super) bench: &'a Bench,
    backend: &'a str,
    samples: RefCell<Samples>,
}

impl<'a> Probe<'a> {
    pub(super) fn new(bench: &'a Bench, backend: &'a str) -> Self {
        Self { bench, backend, samples: RefCell::default() }
    }

    pub(super) fn into_samples(self) -> Samples {
        self.samples.into_inner()
    }

    pub(super) async fn time<T>(
        &self,
        measure: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        ensure!(!self.bench.halt.is_cancelled(), "the run was cut short");
        let began = Instant::now();
        let result = call.await?;
        let (elapsed, mut samples) = (began.elapsed(), self.samples.borrow_mut());
        match samples.iter_mut().find(|(name, _)| name == measure) {
            Some((_, times)) => times.push(elapsed),
            None => samples.push((measure.to_owned(), vec![elapsed])),
        }
        Ok(result)
    }

    /// The id of a new sandbox that has answered its first command.
    pub(super) async fn start(&self) -> Result<String> {
        let Bench { image, cpus, memory, experiment, gateway, .. } = self.bench;
        let start = json!({
            "image": image, "backend": self.backend, "cpus": cpus, "memory": memory,
            "experiment": experiment, "idle_timeout_s": IDLE_TIMEOUT_S,
        });
        let id =
            id_of(&self.call(gateway.request(Method::POST, &["sandboxes"]).json(&start)).await?)?;
        self.echo(&id, None).await?;
        Ok(id)
    }

    /// The id of a copy that has answered its first command.
    pub(super) async fn fork(&self, id: &str) -> Result<String> {
        let forked = self.call(self.post(id, "fork").json(&json!({"count": 1}))).await?;
        let copy = id_of(&forked["sandboxes"][0])?;
        self.echo(&copy, None).await?;
        Ok(copy)
    }

    /// Posts `action` (`pause`, `resume` or `snapshots`) to a sandbox, and returns the id in the reply.
    pub(super) async fn post_action(&self, id: &str, action: &str) -> Result<String> {
        id_of(&self.call(self.post(id, action)).await?)
    }

    pub(super) async fn delete(&self, kind: &str, id: &str) -> Result<()> {
        self.call(self.bench.gateway.request(Method::DELETE, &[kind, id])).await.map(drop)
    }

    pub(super) async fn echo(&self, id: &str, session: Option<&str>) -> Result<()> {
        let exec = json!({"command": "echo hi", "session": session});
        let result = self.call(self.post(id, "exec").json(&exec)).await?;
        ensure!(result["stdout"] == "hi\n", "`echo hi` gave {result}");
        Ok(())
    }

    pub(super) async fn upload(&self, id: &str, content: &Bytes) -> Result<()> {
        let request = self.bench.gateway.request(Method::PUT, &["sandboxes", id, "files"]);
        let written = self.call(request.query(&FILE).body(content.clone())).await?;
        ensure!(written["bytes"] == content.len(), "an upload gave {written}");
        Ok(())
    }

    pub(super) async fn download(&self, id: &str, content: &[u8]) -> Result<()> {
        let request = self.bench.gateway.request(Method::GET, &["sandboxes", id, "files"]);
        let mut response = self.bench.gateway.send(request.query(&FILE)).await?;
        let mut due = content;
        while let Some(chunk) = response.chunk().await? {
            due = due.strip_prefix(&*chunk).context("a download differs from its upload")?;
        }
        ensure!(due.is_empty(), "a download ended {} bytes early", due.len());
        Ok(())
    }

    /// Follows a process that writes this much, until it ends.
    pub(super) async fn stream(&self, id: &str, bytes: usize) -> Result<()> {
        let command = format!("yes {} | head -c {bytes}", "x".repeat(79));
        let start = json!({"command": command, "await_reader": true});
        let process = id_of(&self.call(self.post(id, "processes").json(&start)).await?)?;
        let path = ["sandboxes", id, "processes", &process, "events"];
        let gateway = &self.bench.gateway;
        let events = gateway.send(gateway.request(Method::GET, &path)).await?.text().await?;
        let last = events.trim_end().rsplit("\n\n").next().unwrap_or_default();
        ensure!(last.contains("event: exit") && events.len() > bytes, "a stream ended in {last:?}");
        Ok(())
    }

    fn post(&self, id: &str, route: &str) -> RequestBuilder {
        self.bench.gateway.request(Method::POST, &["sandboxes", id, route])
    }

    async fn call(&self, request: RequestBuilder) -> Result<Value> {
        self.bench.gateway.call(request).await
    }
}

fn id_of(made: &Value) -> Result<String> {
    made["id"].as_str().map(String::from).context("that is no sandgate")
}
