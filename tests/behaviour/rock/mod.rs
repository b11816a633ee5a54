//! The ROCK dialect, over plain HTTP. `tests/sdk` drives it with the SDKs.

mod commands;
mod files;
mod lifecycle;
mod ports;
mod recorded;

use reqwest::{Method, RequestBuilder};
use sandgate_harness::{Client, Reply, Sandbox, Value, image, json};

const ROCK: &str = "/apis/envs/sandbox/v1";

/// One sandbox, through ROCK's routes.
struct Rock(Sandbox);

impl Rock {
    async fn start(client: &Client) -> Self {
        Self::start_with(client, json!({})).await
    }

    async fn start_with(client: &Client, fields: Value) -> Self {
        let started = client.post(&format!("{ROCK}/start"), small(fields)).await.result();
        Self(client.attach(&started["sandbox_id"]))
    }

    /// The sandbox's id is added to `fields`.
    fn request(&self, route: &str, mut fields: Value) -> RequestBuilder {
        fields["sandbox_id"] = self.0.id.as_str().into();
        self.0.client.request(Method::POST, &format!("{ROCK}/{route}")).json(&fields)
    }

    async fn call(&self, route: &str, fields: Value) -> Reply {
        Reply::to(self.request(route, fields)).await
    }

    async fn get(&self, route: &str) -> Reply {
        let query = format!("sandbox_id={}&include_all_states=true", self.0.id);
        self.0.client.get(&format!("{ROCK}/{route}?{query}")).await
    }

    async fn run(&self, command: &str) -> Reply {
        self.call("run_in_session", json!({"command": command})).await
    }

    /// The output of a command that must succeed in the default session.
    async fn sh(&self, command: &str) -> String {
        self.run(command).await.result()["output"].as_str().unwrap().to_owned()
    }
}

/// A start that fits on a small cluster, unless `fields` say otherwise.
fn small(fields: Value) -> Value {
    let mut start = json!({"image": image(), "cpus": 0.25, "memory": "256m"});
    start.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    start
}

trait Enveloped {
    fn result(&self) -> Value;
    /// Checks that it is a Failed envelope for this cause, and returns its `error`.
    fn failure(&self, cause: &str) -> String;
}

impl Enveloped for Reply {
    #[track_caller]
    fn result(&self) -> Value {
        let mut envelope = self.ok();
        assert_eq!(envelope["status"], "Success", "{self:?}");
        envelope["result"].take()
    }

    #[track_caller]
    fn failure(&self, cause: &str) -> String {
        let envelope = self.json();
        assert!(envelope["status"] == "Failed" && envelope["message"] == cause, "{self:?}");
        envelope["error"].as_str().unwrap().to_owned()
    }
}

#[track_caller]
fn assert_has(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "no {part:?} in {:?}", text.as_ref());
}
