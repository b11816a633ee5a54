//! Starting a sandbox.

use std::{collections::BTreeMap, time::Duration};

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
};
use sandgate_control::{Caller, Control, Error, Origin, StartRequest};
use sandgate_model::{ByteSize, Image, Seconds, Tags, Terms};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{
    errors::{Failure, unsupported},
    view::Connection,
};
use crate::{
    App,
    auth::Authorized,
    error::{ApiError, Result},
    extract::{Json, header_tags, header_text, idempotency_key},
};

pub(super) const DEFAULT_TIMEOUT: Seconds = Seconds::new(300);

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::NewSandbox, example = json!({"templateID": "host", "timeout": 300, "metadata": {"run": "demo"}}))]
pub(super) struct NewSandbox {
    /// A template, a snapshot, an alias in `[images]`, `base` or `host`.
    #[serde(rename = "templateID")]
    template_id: String,
    /// Seconds until the sandbox is stopped or paused, even if it is busy. 300 by default.
    timeout: Option<Seconds>,
    /// Stored as the sandbox's labels.
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    /// Pauses the sandbox at the timeout instead of stopping it.
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    #[schema(inline)]
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u64>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    #[schema(inline)]
    network: Option<Network>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: BTreeMap<String, Value>,
}

#[derive(Deserialize, ToSchema)]
struct AutoResume {
    /// Resumes the paused sandbox on a command, a file call or a request to a port.
    enabled: bool,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::NewNetwork)]
struct Network {
    /// Whether the sandbox's ports are reachable without the traffic token. By default they are
    /// only if the gateway needs no keys.
    allow_public_traffic: Option<bool>,
    /// Only `["0.0.0.0/0"]` is supported, which blocks all outbound traffic.
    deny_out: Option<Vec<String>>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: BTreeMap<String, Value>,
}

/// Create a sandbox
///
/// Responds once the sandbox is running. Accepts the headers `Idempotency-Key`, `X-Cluster` (a
/// backend's name), `X-User-Id` and `X-Experiment-Id`.
#[utoipa::path(
    post, path = "/v2/sandboxes", tag = "E2B", operation_id = "e2b_create", request_body = NewSandbox,
    responses((status = CREATED, description = "The sandbox is running", body = Connection), Failure),
)]
pub(super) async fn create(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(new): Json<NewSandbox>,
) -> Result<(StatusCode, Json<Connection>)> {
    let control = &app.control;
    let template = template_request(control, &caller, &new.template_id).await?;
    let request =
        new.into_request(template, &headers, app.e2b.public_ports || !control.keys.are_needed())?;
    let sandbox =
        control.records.running(&caller, &control.starts.start(&caller, request).await?.id).await?;
    Ok((StatusCode::CREATED, Json(Connection::new(&app, &sandbox, &headers))))
}

/// Create a sandbox, as older SDKs do
///
/// The same as `POST /v2/sandboxes`. The sandbox always has an access token.
#[utoipa::path(
    post, path = "/sandboxes", tag = "E2B", operation_id = "e2b_create_v1", request_body = NewSandbox,
    responses((status = CREATED, description = "The sandbox is running", body = Connection), Failure),
)]
pub(super) async fn create_v1(
    app: State<App>,
    caller: Authorized,
    headers: HeaderMap,
    new: Json<NewSandbox>,
) -> Result<(StatusCode, Json<Connection>)> {
    create(app, caller, headers, new).await
}

/// Resolves a template name to a start request. If no template has the name, it may be `base`
/// (E2B's default image), `host` (the local backend's image) or the id of a `/v1` snapshot.
pub(super) async fn template_request(
    control: &Control,
    caller: &Caller,
    name: &str,
) -> Result<StartRequest> {
    let name = name.trim();
    match control.templates.start_request(caller, name).await {
        Err(Error::NotFound { .. }) => {}
        found => return Ok(found?),
    }
    let image =
        |reference: &str| Origin::Image(Image { reference: reference.into(), ..Image::default() });
    let origin = match (name, name.parse()) {
        ("base", _) => image("e2bdev/base"),
        ("host", _) => image("host"),
        (_, Ok(id)) if control.snapshots.get(caller, &id).await.is_ok() => Origin::Snapshot(id),
        _ => {
            let message = format!(
                "template `{name}` not found: build it from an image, or name it in the gateway's [images]"
            );
            return Err(ApiError::new(StatusCode::NOT_FOUND, "not_found", message));
        }
    };
    Ok(StartRequest { origin, image_name: Some(name.into()), ..StartRequest::default() })
}

pub(super) fn nonzero_timeout(timeout: Seconds) -> Result<Duration> {
    let nonzero_timeout = Some(timeout.0).filter(|timeout| !timeout.is_zero());
    nonzero_timeout.ok_or_else(|| ApiError::invalid("timeout", "must be above zero"))
}

impl NewSandbox {
    fn into_request(
        self,
        template: StartRequest,
        headers: &HeaderMap,
        public_by_default: bool,
    ) -> Result<StartRequest> {
        let unsupported_fields = ["mcp", "iam", "volumeMounts"];
        if let Some(name) =
            unsupported_fields.iter().find(|name| self.others.get(**name).is_some_and(is_set))
        {
            return Err(unsupported(format_args!("`{name}`")));
        }
        let network = self.network.unwrap_or_default();
        let cut_off = network.denies_all()?;
        let timeout = nonzero_timeout(self.timeout.unwrap_or(DEFAULT_TIMEOUT))?;
        Ok(StartRequest {
            idempotency_key: idempotency_key(headers),
            backend: header_text(headers, "x-cluster"),
            cpus: self.cpu_count.or(template.cpus),
            memory: self.memory_mb.map(|count| ByteSize::mib(count.into())).or(template.memory),
            network: if cut_off { Some(false) } else { self.allow_internet_access },
            idle_timeout: Some(timeout),
            pause_keeps_processes: self.auto_pause_memory == Some(true),
            terms: Terms {
                run_for: Some(timeout),
                pause_at_deadline: self.auto_pause.unwrap_or_default(),
                wake_on_call: self.auto_resume.is_some_and(|resume| resume.enabled),
                keep_paused_for: self.paused_retention_seconds.map(Duration::from_secs),
                public_ports: network.allow_public_traffic.unwrap_or(public_by_default),
                ..template.terms
            },
            env: self.env_vars.unwrap_or_default(),
            tags: Tags { labels: self.metadata.unwrap_or_default(), ..header_tags(headers) },
            ..template
        })
    }
}

impl Network {
    /// Whether all outbound traffic is denied. Fails on any rule that the gateway cannot enforce.
    fn denies_all(&self) -> Result<bool> {
        // `exposeLocalhostPorts` can be ignored, because loopback ports are always reachable.
        let mut rules = self.others.iter().filter(|(name, _)| *name != "exposeLocalhostPorts");
        if let Some((name, _)) = rules.find(|(_, value)| is_set(value)) {
            return Err(unsupported(format_args!("`network.{name}`")));
        }
        match self.deny_out.as_deref().unwrap_or_default() {
            [] => Ok(false),
            denied if denied.iter().any(|range| range == "0.0.0.0/0") => Ok(true),
            _ => Err(unsupported("`network.denyOut` with anything but 0.0.0.0/0")),
        }
    }
}

fn is_set(value: &Value) -> bool {
    ![Value::Null, json!([]), json!({})].contains(value)
}
