//! A sandbox as E2B shows it.

use std::{collections::BTreeMap, net::IpAddr};

use axum::http::{HeaderMap, uri::Authority};
use jiff::Timestamp;
use sandgate_control::Grant;
use sandgate_model::{Sandbox, SandboxId, State};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{App, extract::header_text};

/// The lowest envd version for which the SDKs enable every feature.
const ENVD_VERSION: &str = "0.6.4";

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::Identity)]
struct Identity {
    #[serde(rename = "sandboxID")]
    sandbox_id: SandboxId,
    #[serde(rename = "templateID")]
    template_id: String,
    /// The backend's name.
    #[serde(rename = "clientID")]
    client_id: String,
    envd_version: &'static str,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u64,
}

/// A sandbox's identity, with the tokens and the domain needed to use it.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::Sandbox)]
pub(super) struct Connection {
    #[serde(flatten)]
    identity: Identity,
    /// The token for commands and files. Send it as `X-Access-Token`.
    envd_access_token: String,
    /// The token for ports. Send it as `E2b-Traffic-Access-Token`.
    traffic_access_token: String,
    /// The sandbox's ports are at `{port}-{sandboxID}.{domain}`.
    domain: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::ListedSandbox)]
pub(super) struct Listed {
    #[serde(flatten)]
    identity: Identity,
    state: State,
    metadata: BTreeMap<String, String>,
    #[schema(value_type = String, format = DateTime)]
    started_at: Timestamp,
    /// When the sandbox's timeout runs out, or when it was paused.
    #[schema(value_type = String, format = DateTime)]
    end_at: Timestamp,
    /// 0 if there is no disk limit.
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    paused_retention_seconds: Option<u64>,
    /// When the sandbox will be removed if it stays paused.
    #[schema(value_type = Option<String>, format = DateTime)]
    expires_at: Option<Timestamp>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::SandboxDetail)]
pub(super) struct Detail {
    #[serde(flatten)]
    listed: Listed,
    envd_access_token: String,
    domain: String,
    allow_internet_access: bool,
    #[schema(inline)]
    network: Network,
    #[schema(inline)]
    lifecycle: Lifecycle,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Network {
    allow_public_traffic: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    auto_resume: bool,
    /// `kill` or `pause`.
    on_timeout: &'static str,
}

impl From<&Sandbox> for Identity {
    fn from(sandbox: &Sandbox) -> Self {
        Self {
            sandbox_id: sandbox.id.clone(),
            template_id: sandbox.image.clone(),
            client_id: sandbox.placement.backend.clone(),
            envd_version: ENVD_VERSION,
            cpu_count: cpu_count(sandbox),
            memory_mb: sandbox.spec.resources.memory.0 >> 20,
        }
    }
}

pub(super) fn cpu_count(sandbox: &Sandbox) -> u32 {
    sandbox.spec.resources.millicpus.div_ceil(1000)
}

impl Connection {
    pub(super) fn new(app: &App, sandbox: &Sandbox, headers: &HeaderMap) -> Self {
        Self {
            identity: sandbox.into(),
            envd_access_token: app.signers.issue(&app.control, &sandbox.id),
            traffic_access_token: app.control.tokens.issue(&sandbox.id, Grant::Ports),
            domain: domain(headers),
        }
    }
}

impl Listed {
    pub(super) fn new(app: &App, sandbox: Sandbox) -> Self {
        let (since, paused) = (sandbox.state_since, sandbox.state() == State::Paused);
        let lifetime = sandbox.lifetime_left(since);
        let run_for = sandbox.terms.run_for.unwrap_or(lifetime).min(lifetime);
        Self {
            identity: (&sandbox).into(),
            state: sandbox.state(),
            started_at: sandbox.created_at,
            end_at: if paused { since } else { since + run_for },
            disk_size_mb: sandbox.spec.resources.disk.unwrap_or_default().0 >> 20,
            paused_retention_seconds: sandbox.terms.keep_paused_for.map(|time| time.as_secs()),
            expires_at: paused.then(|| app.control.records.paused_until(&sandbox)),
            metadata: sandbox.tags.labels,
        }
    }
}

impl Detail {
    pub(super) fn new(app: &App, sandbox: Sandbox, headers: &HeaderMap) -> Self {
        let terms = &sandbox.terms;
        Self {
            envd_access_token: app.signers.issue(&app.control, &sandbox.id),
            domain: domain(headers),
            allow_internet_access: sandbox.spec.network,
            network: Network { allow_public_traffic: terms.public_ports },
            lifecycle: Lifecycle {
                auto_resume: terms.wake_on_call,
                on_timeout: if terms.pause_at_deadline { "pause" } else { "kill" },
            },
            listed: Listed::new(app, sandbox),
        }
    }
}

/// The host name that the caller used. If no domain is returned, the SDKs send tokens to E2B's own domain.
fn domain(headers: &HeaderMap) -> String {
    let authority = header_text(headers, "host").and_then(|host| host.parse::<Authority>().ok());
    let Some(authority) = authority else { return "localhost".into() };
    let address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>();
    match authority.port() {
        // An IP address cannot have subdomains, but every name under `localhost` resolves to loopback.
        Some(port) if address.is_ok_and(|address| address.is_loopback()) => {
            format!("localhost:{port}")
        }
        _ => authority.as_str().strip_prefix("api.").unwrap_or(authority.as_str()).to_owned(),
    }
}
