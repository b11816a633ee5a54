//! What an image says about the processes that run in it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The `config` object of an image's configuration, with Docker's additions. Writers give a field that
/// is not set as missing, null or empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ImageConfig {
    /// Each variable has the form `NAME=value`.
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub shell: Option<Vec<String>>,
    pub on_build: Option<Vec<String>>,
    pub labels: Option<BTreeMap<String, Value>>,
    pub exposed_ports: Option<BTreeMap<String, Value>>,
    pub volumes: Option<BTreeMap<String, Value>>,
    pub stop_signal: Option<String>,
    pub healthcheck: Option<Value>,
    /// From `MAINTAINER`. A pushed image has it beside `config`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub author: Option<String>,
}

impl ImageConfig {
    pub fn working_dir(&self) -> Option<&str> {
        self.working_dir.as_deref().filter(|folder| !folder.is_empty())
    }

    pub fn user(&self) -> Option<&str> {
        self.user.as_deref().filter(|user| !user.is_empty())
    }

    /// `ENTRYPOINT` followed by `CMD`.
    pub fn command(&self) -> Vec<String> {
        self.entrypoint.iter().chain(&self.cmd).flatten().cloned().collect()
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().flatten().rev().find_map(|it| it.strip_prefix(name)?.strip_prefix('='))
    }

    /// A variable that exists keeps its place.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        let (env, new) = (self.env.get_or_insert_default(), format!("{name}={value}"));
        match env.iter_mut().rev().find(|it| it.starts_with(&new[..=name.len()])) {
            Some(old) => *old = new,
            None => env.push(new),
        }
    }
}

/// The architecture of this machine and of the embedded sandbox agent, as images and Kubernetes
/// spell it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}
