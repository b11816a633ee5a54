//! Dockerfile builds, through `/v1`.

use reqwest::{Method, RequestBuilder};

use crate::{Client, Events, Value, oci::Layer};

/// A build that has ended.
#[derive(Debug)]
pub struct Build {
    /// Each line begins with its event's name, as in `step line 1: FROM host`.
    pub log: Vec<String>,
    /// The data of `built` or of `error`.
    pub outcome: Value,
}

impl Client {
    /// `query` follows `?name=`, as in `task&no_cache=true`.
    pub fn build_request(&self, query: &str, dockerfile: &str, context: Layer) -> RequestBuilder {
        let request = self.request(Method::POST, &format!("/v1/images/build?name={query}"));
        request.body(context.file("Dockerfile", dockerfile).into_tar())
    }

    pub async fn build(&self, query: &str, dockerfile: &str) -> Build {
        self.build_with(query, dockerfile, Layer::new()).await
    }

    pub async fn build_with(&self, query: &str, dockerfile: &str, context: Layer) -> Build {
        let (mut events, mut log) =
            (Events::open(self.build_request(query, dockerfile, context)).await, Vec::new());
        loop {
            let event = events.next().await;
            match event.data["text"].as_str() {
                Some(text) => log.push(format!("{} {text}", event.name)),
                None => return Build { log, outcome: event.data },
            }
        }
    }

    /// `KIND NAME` for each entry of `GET /v1/images`, sorted.
    pub async fn images(&self) -> Vec<String> {
        let listed = self.get("/v1/images").await.ok();
        let line = |it: &Value| format!("{} {}", it["kind"], it["name"]).replace('"', "");
        let mut lines = Vec::from_iter(listed["images"].as_array().unwrap().iter().map(line));
        lines.sort();
        lines
    }
}

impl Build {
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.outcome["name"].is_string(), "{self:#?}");
        self
    }

    /// Asserts that the build failed with this code, and returns the cause.
    #[track_caller]
    pub fn failure(&self, code: &str) -> &str {
        assert_eq!(self.outcome["code"], code, "{self:#?}");
        self.outcome["detail"].as_str().unwrap()
    }

    /// What the steps that ran have printed.
    pub fn output(&self) -> Vec<&str> {
        self.log.iter().filter_map(|line| line.strip_prefix("output ")).collect()
    }
}
