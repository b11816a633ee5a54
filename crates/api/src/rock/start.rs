//! Starting and restarting.

use std::time::Duration;

use axum::{extract::State, http::HeaderMap, response::Response};
use sandgate_control::{Caller, Error, Origin, StartRequest};
use sandgate_model::{
    ByteSize, Credentials, Image, PullPolicy, RegistryLogin, SandboxId, Seconds, Tags,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    envelope::{Envelope, FailureFormat, ResultFields},
    keep_alive::{KEEP_ALIVE_INTERVAL, with_keep_alive},
    lifecycle::SandboxRef,
    status::{Machine, UNTAGGED},
};
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::{ApiError, Result},
    extract::{Json, Path, header_tags, header_text, idempotency_key},
};

/// The CPUs and memory that ROCK's SDKs ask for when their user names no size.
pub(crate) const DEFAULT_SIZE: (f64, ByteSize) = (2.0, ByteSize::gib(8));
/// How long `start_async` waits. The SDKs sleep 3 s between polls, so waiting here gets them an
/// answer sooner.
const MAX_START_WAIT: Duration = Duration::from_secs(10);
/// What the SDKs send when their user named no cluster.
const SDK_CLUSTERS: [&str; 2] = ["zb", "vpc-nt-a"];

#[derive(Default, Deserialize, ToSchema)]
#[schema(as = rock::Start)]
pub(super) struct Start {
    image: String,
    /// Generated if left out. An id cannot be reused.
    sandbox_id: Option<SandboxId>,
    /// The sandbox stops after this many minutes without a call or a running command. 30 by default.
    auto_clear_time_minutes: Option<f64>,
    /// Seconds, after which the start is cancelled.
    startup_timeout: Option<Seconds>,
    /// 2 by default.
    cpus: Option<f64>,
    /// A CPU limit above `cpus`. Only `cpus` is billed.
    limit_cpus: Option<f64>,
    /// `8g` by default.
    memory: Option<ByteSize>,
    /// The disk limit, on backends that can enforce one.
    disk: Option<ByteSize>,
    num_gpus: Option<f64>,
    accelerator_type: Option<String>,
    /// How long to keep the sandbox's files after a stop, so that it can be restarted.
    auto_delete_seconds: Option<Seconds>,
    /// Nothing is archived. Any value keeps the files for as long as the gateway allows.
    auto_archive_seconds: Option<Seconds>,
    pull: Option<PullPolicy>,
    registry_username: Option<String>,
    registry_password: Option<String>,
    /// Only `linux`.
    image_os: Option<String>,
    use_kata_runtime: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Started)]
pub(super) struct Started {
    #[serde(flatten)]
    verdict: ResultFields,
    #[serde(flatten)]
    machine: Machine,
}

/// Start a sandbox
///
/// Responds when the sandbox is running or has failed, or after 10 s. In that case, poll
/// `get_status`. `X-Cluster` may name a backend. `X-User-Id`, `X-Experiment-Id` and `X-Namespace`
/// are recorded for reports.
#[utoipa::path(
    post, path = "/start_async",
    request_body(content = Start, example = json!({"image": "host", "sandbox_id": "demo", "auto_delete_seconds": 600})),
    responses((status = OK, description = "The sandbox, or why there is none", body = Envelope<Started>)),
)]
pub(super) async fn start_async(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(start): Json<Start>,
) -> Result<Envelope<Started>> {
    let id = app.control.starts.start(&caller, start.request(&app, &headers)?).await?.id;
    started(&app, &caller, &id, Some(MAX_START_WAIT)).await
}

/// Start a sandbox and wait
///
/// The same as `start_async`, but waits until the sandbox is running or has failed.
#[utoipa::path(
    post, path = "/start", request_body(content = Start, example = json!({"image": "host", "auto_clear_time_minutes": 5})),
    responses((status = OK, description = "The sandbox, or why there is none", body = Envelope<Started>)),
)]
pub(super) async fn start(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(start): Json<Start>,
) -> Result<Response> {
    let id = app.control.starts.start(&caller, start.request(&app, &headers)?).await?.id;
    let wait = async move { started(&app, &caller, &id, None).await };
    Ok(with_keep_alive(KEEP_ALIVE_INTERVAL, FailureFormat::Coded, wait).await)
}

/// Restart a stopped sandbox
///
/// The sandbox must have been started with `auto_delete_seconds`. Its files are restored, but not
/// its processes or sessions.
#[utoipa::path(
    post, path = "/restart", request_body = SandboxRef,
    responses((status = OK, description = "As for a start", body = Envelope<Started>)),
)]
pub(super) async fn restart(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Json(SandboxRef { sandbox_id }): Json<SandboxRef>,
) -> Result<Envelope<Started>> {
    app.control.pauses.restart(&caller, &sandbox_id).await?;
    started(&app, &caller, &sandbox_id, Some(MAX_START_WAIT)).await
}

/// Restart a stopped sandbox, named in the path
///
/// The same as `restart`.
#[utoipa::path(
    post, path = "/sandboxes/{id}/restart", params(SandboxPath),
    responses((status = OK, description = "As for a start", body = Envelope<Started>)),
)]
pub(super) async fn restart_by_path(
    app: State<App>,
    caller: Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
) -> Result<Envelope<Started>> {
    restart(app, caller, Json(SandboxRef { sandbox_id: id })).await
}

async fn started(
    app: &App,
    caller: &Caller,
    id: &SandboxId,
    max_wait: Option<Duration>,
) -> Result<Envelope<Started>> {
    let sandbox = app.control.records.settled(caller, id, max_wait).await?;
    if sandbox.state().has_ended() {
        return Err(Error::wrong_state(&sandbox).into());
    }
    Ok(Envelope::of(Started { verdict: ResultFields::default(), machine: Machine::of(&sandbox) }))
}

impl Start {
    pub(super) fn of_image(image: String) -> Self {
        Self { image, ..Self::default() }
    }

    pub(super) fn request(self, app: &App, headers: &HeaderMap) -> Result<StartRequest> {
        if self.image_os.is_some_and(|os| !os.trim().eq_ignore_ascii_case("linux")) {
            return Err(ApiError::invalid("image_os", "only `linux` is supported"));
        }
        let idle_timeout = Seconds::try_from(self.auto_clear_time_minutes.unwrap_or(30.0) * 60.0)
            .map_err(|cause| ApiError::invalid("auto_clear_time_minutes", cause))?;
        let gpus = self.num_gpus.unwrap_or_default();
        if gpus < 0.0 || gpus.fract() != 0.0 {
            return Err(ApiError::invalid("num_gpus", "expected a whole number"));
        }
        let kept_for = self.auto_delete_seconds.map(Duration::from).filter(|time| !time.is_zero());
        let tag = |tag: Option<String>| tag.or_else(|| Some(UNTAGGED.to_owned()));
        let Tags { user, experiment, namespace, labels } = header_tags(headers);
        Ok(StartRequest {
            origin: Origin::Image(Image {
                reference: self.image,
                pull: self.pull.unwrap_or_default(),
                credentials: credentials(self.registry_username, self.registry_password),
                vouched: false,
            }),
            id: self.sandbox_id,
            idempotency_key: idempotency_key(headers),
            backend: backend(app, header_text(headers, "x-cluster"))?,
            cpus: Some(self.cpus.unwrap_or(DEFAULT_SIZE.0)),
            burst_cpus: self.limit_cpus,
            memory: Some(self.memory.unwrap_or(DEFAULT_SIZE.1)),
            disk: self.disk,
            gpus: gpus as u32,
            gpu_model: self.accelerator_type,
            own_kernel: self.use_kata_runtime.unwrap_or_default(),
            idle_timeout: Some(idle_timeout.into()),
            startup_timeout: self.startup_timeout.map(Duration::from),
            keep_stopped_for: kept_for.or(self.auto_archive_seconds.and(Some(Duration::MAX))),
            tags: Tags {
                user: tag(user),
                experiment: tag(experiment),
                namespace: tag(namespace),
                labels,
            },
            ..StartRequest::default()
        })
    }
}

pub(super) fn credentials(
    username: Option<String>,
    password: Option<String>,
) -> Option<RegistryLogin> {
    let (username, password) = (username.unwrap_or_default(), password.unwrap_or_default());
    (!username.is_empty() || !password.is_empty())
        .then_some(RegistryLogin::Caller(Credentials { username, password }))
}

/// The backend that a cluster's name pins, if any.
fn backend(app: &App, cluster: Option<String>) -> Result<Option<String>> {
    let Some(cluster) = cluster else { return Ok(None) };
    let backends =
        Vec::from_iter(app.control.backends.all().iter().map(|backend| backend.name.as_str()));
    if backends.contains(&cluster.as_str()) {
        Ok(Some(cluster))
    } else if SDK_CLUSTERS.contains(&cluster.as_str()) || app.rock.clusters.contains(&cluster) {
        Ok(None)
    } else {
        let cause = format!(
            "`{cluster}` is not a backend ({}); to let the gateway choose one for it, add it to \
             `clusters` under [rock] in the configuration",
            backends.join(", ")
        );
        Err(ApiError::invalid("X-Cluster", cause))
    }
}
