//! Starting sandboxes.

use std::collections::BTreeMap;

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
};
use sandgate_control::{Origin, StartRequest};
use sandgate_model::{
    ByteSize, Credentials, Image, PullPolicy, RegistryLogin, Seconds, SnapshotId, Tags,
};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::view::{SandboxView, Sandboxes};
use crate::{
    App,
    auth::Authorized,
    error::{ApiError, Problem, Result},
    extract::{Json, header_tags, idempotency_key},
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"image": "host", "cpus": 1, "memory": "1G", "experiment": "demo"}))]
pub(super) struct Start {
    /// An OCI image, one that this key has built, or `host` on the local backend. Give this or `snapshot`.
    image: Option<String>,
    /// A snapshot to start from. Its size, network and limits are then the defaults.
    snapshot: Option<SnapshotId>,
    pull: Option<PullPolicy>,
    registry_login: Option<Credentials>,
    /// Pins the backend, by its name.
    backend: Option<String>,
    cpus: Option<f64>,
    memory: Option<ByteSize>,
    /// The disk limit, on backends that can enforce one.
    disk: Option<ByteSize>,
    gpus: Option<u32>,
    gpu_model: Option<String>,
    /// Variables for every command, over the image's.
    env: Option<BTreeMap<String, String>>,
    /// Also runs the image's `ENTRYPOINT` and `CMD`, as the background process with the tag `main`.
    entrypoint: Option<bool>,
    /// If false, the sandbox has no network access.
    network: Option<bool>,
    /// The sandbox stops after this many seconds without a call or a running command.
    idle_timeout_s: Option<Seconds>,
    /// The sandbox stops after running for this many seconds.
    max_lifetime_s: Option<Seconds>,
    /// The start fails if the sandbox is not running within this many seconds.
    startup_timeout_s: Option<Seconds>,
    /// The user to show in reports. Defaults to the header `X-User-Id`.
    user: Option<String>,
    /// The experiment to show in reports. Defaults to the header `X-Experiment-Id`.
    experiment: Option<String>,
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"count": 2, "sandbox": {"image": "host", "labels": {"group": "demo"}}}))]
pub(super) struct StartGroup {
    #[schema(minimum = 1, maximum = 256)]
    count: u32,
    sandbox: Start,
}

/// Only for the OpenAPI document.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub(super) struct Idempotency {
    /// A repeat with the same key gives the first call's result. The same key with another body is a conflict.
    #[param(rename = "Idempotency-Key")]
    _key: Option<String>,
}

/// Start a sandbox
///
/// Responds once the sandbox is running. A failed start has the code `start_failed`, and leaves
/// nothing behind.
#[utoipa::path(
    post, path = "/v1/sandboxes", tag = "Sandboxes", params(Idempotency), request_body = Start,
    responses((status = CREATED, description = "The sandbox is running", body = SandboxView), Problem),
)]
pub(super) async fn start(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(start): Json<Start>,
) -> Result<(StatusCode, Json<SandboxView>)> {
    let starting = app.control.starts.start(&caller, start.into_request(&headers)?).await?;
    Ok((
        StatusCode::CREATED,
        Json(app.control.records.running(&caller, &starting.id).await?.into()),
    ))
}

/// Start many sandboxes
///
/// Starts `count` identical sandboxes, and responds once all are running. If one fails, the others
/// are stopped.
#[utoipa::path(
    post, path = "/v1/sandbox-groups", tag = "Sandboxes", params(Idempotency), request_body = StartGroup,
    responses((status = CREATED, description = "The running sandboxes", body = Sandboxes), Problem),
)]
pub(super) async fn start_group(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(group): Json<StartGroup>,
) -> Result<(StatusCode, Json<Sandboxes>)> {
    let request = group.sandbox.into_request(&headers)?;
    let started = app.control.starts.start_group(&caller, request, group.count).await?;
    Ok((StatusCode::CREATED, Json(started.into())))
}

impl Start {
    pub(super) fn into_request(self, headers: &HeaderMap) -> Result<StartRequest> {
        let (pull, credentials) =
            (self.pull.unwrap_or_default(), self.registry_login.map(RegistryLogin::Caller));
        let origin = match (self.image, self.snapshot) {
            (Some(reference), None) => {
                Origin::Image(Image { reference, pull, credentials, vouched: false })
            }
            (None, Some(snapshot)) => Origin::Snapshot(snapshot),
            _ => return Err(ApiError::invalid("image", "give either `image` or `snapshot`")),
        };
        let tags = header_tags(headers);
        Ok(StartRequest {
            origin,
            idempotency_key: idempotency_key(headers),
            backend: self.backend,
            cpus: self.cpus,
            memory: self.memory,
            disk: self.disk,
            gpus: self.gpus.unwrap_or_default(),
            gpu_model: self.gpu_model,
            entrypoint: self.entrypoint.unwrap_or_default(),
            network: self.network,
            idle_timeout: self.idle_timeout_s.map(Into::into),
            max_lifetime: self.max_lifetime_s.map(Into::into),
            startup_timeout: self.startup_timeout_s.map(Into::into),
            env: self.env.unwrap_or_default(),
            tags: Tags {
                user: self.user.or(tags.user),
                experiment: self.experiment.or(tags.experiment),
                labels: self.labels.unwrap_or_default(),
                ..tags
            },
            ..StartRequest::default()
        })
    }
}
