//! A sandbox as ROCK describes it.

use std::{collections::BTreeMap, time::Duration};

use axum::extract::State as AppState;
use jiff::Timestamp;
use sandgate_control::{Caller, Control, Error};
use sandgate_model::{Sandbox, SandboxId, State, Transition};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    envelope::{Envelope, time},
    lifecycle::SandboxRef,
};
use crate::{App, auth::Authorized, error::Result, extract::Query};

/// ROCK's user, experiment and namespace for a caller who names none.
pub(super) const UNTAGGED: &str = "default";
/// How long `get_status` waits for a start. The newest TypeScript SDK times out after 10 s.
const MAX_POLL_WAIT: Duration = Duration::from_secs(8);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct StatusQuery {
    #[param(value_type = String, example = "demo")]
    sandbox_id: SandboxId,
    /// Also describes a sandbox that has stopped.
    #[param(value_type = Option<bool>)]
    include_all_states: Option<Flag>,
}

/// Python writes `True` into a query.
#[derive(PartialEq, Eq, Deserialize)]
enum Flag {
    #[serde(alias = "true", alias = "1")]
    True,
    #[serde(alias = "false", alias = "0")]
    False,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Machine)]
pub(super) struct Machine {
    sandbox_id: SandboxId,
    /// The backend's name.
    host_name: String,
    /// Empty: ports are reached through the proxy routes.
    host_ip: &'static str,
    cpus: f64,
    memory: String,
    /// Null if the backend enforces no ceiling.
    disk: Option<String>,
    disk_limit_rootfs: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Status)]
pub(super) struct Status {
    #[serde(flatten)]
    machine: Machine,
    state: RockState,
    is_alive: bool,
    /// The phases `image_pull` and `docker_run`, which here begin and end together.
    status: BTreeMap<&'static str, Phase>,
    /// Empty.
    port_mapping: BTreeMap<String, u16>,
    image: String,
    user_id: String,
    experiment_id: String,
    namespace: String,
    num_gpus: Option<u32>,
    accelerator_type: Option<String>,
    gateway_version: &'static str,
    swe_rex_version: &'static str,
    create_time: String,
    start_time: Option<String>,
    stop_time: Option<String>,
    delete_time: Option<String>,
    /// When the sandbox will stop if it stays idle. Only `get_status` returns this.
    auto_stop_time: Option<String>,
    auto_delete_time: Option<String>,
    archive_time: Option<String>,
    auto_archive_time: Option<String>,
    state_history: Vec<Change>,
}

/// A sandbox's state. The SDKs throw on any other value, so paused and failed sandboxes are mapped
/// to these.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = rock::State)]
pub(super) enum RockState {
    Pending,
    Running,
    Stopped,
    Deleted,
}

#[derive(Clone, Serialize, ToSchema)]
#[schema(as = rock::Phase)]
struct Phase {
    /// `running`, `success` or `failed`.
    status: &'static str,
    /// What the start is waiting for, why it failed, or which features the sandbox lacks.
    message: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Change)]
struct Change {
    from_state: RockState,
    to_state: RockState,
    event: &'static str,
    timestamp: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Liveness)]
pub(super) struct Liveness {
    is_alive: bool,
    /// The backend's name, or why the sandbox does not run.
    message: String,
}

/// Get a sandbox's status
///
/// Waits up to 8 s for a pending sandbox to run or fail. Resets the sandbox's auto-clear timer.
#[utoipa::path(
    get, path = "/get_status", params(StatusQuery),
    responses((status = OK, description = "Its status, or why it has none", body = Envelope<Status>)),
)]
pub(super) async fn get_status(
    AppState(app): AppState<App>,
    Authorized(caller): Authorized,
    Query(query): Query<StatusQuery>,
) -> Result<Envelope<Status>> {
    let sandbox = verified_sandbox(&app.control, &caller, &query.sandbox_id, MAX_POLL_WAIT).await?;
    let active = matches!(sandbox.state(), State::Queued | State::Starting | State::Running);
    if !active && query.include_all_states != Some(Flag::True) {
        return Err(Error::wrong_state(&sandbox).into());
    }
    let now = Timestamp::now();
    let left = sandbox.spec.idle_timeout.min(sandbox.lifetime_left(now));
    let auto_stop_time = active.then(|| time(now + left));
    Ok(Envelope::of(Status { auto_stop_time, ..Status::of(sandbox) }))
}

/// Is a sandbox running?
///
/// An unknown sandbox is reported as not running. Resets the sandbox's auto-clear timer.
#[utoipa::path(
    get, path = "/is_alive", params(SandboxRef),
    responses((status = OK, description = "Whether the sandbox is running", body = Envelope<Liveness>)),
)]
pub(super) async fn is_alive(
    AppState(app): AppState<App>,
    Authorized(caller): Authorized,
    Query(SandboxRef { sandbox_id }): Query<SandboxRef>,
) -> Result<Envelope<Liveness>> {
    let (is_alive, message) =
        match verified_sandbox(&app.control, &caller, &sandbox_id, Duration::ZERO).await {
            Ok(sandbox) if sandbox.state() == State::Running => (true, sandbox.placement.backend),
            Ok(sandbox) => (false, Error::wrong_state(&sandbox).to_string()),
            Err(unknown @ Error::NotFound { .. }) => (false, unknown.to_string()),
            Err(error) => return Err(error.into()),
        };
    Ok(Envelope::of(Liveness { is_alive, message }))
}

impl Machine {
    pub(super) fn of(sandbox: &Sandbox) -> Self {
        let resources = &sandbox.spec.resources;
        let disk = resources.disk.map(|size| size.to_string().replace('i', ""));
        Self {
            sandbox_id: sandbox.id.clone(),
            host_name: sandbox.placement.backend.clone(),
            host_ip: "",
            cpus: resources.cpus(),
            memory: format!("{:.2}g", resources.memory.as_gib()),
            disk_limit_rootfs: disk.clone(),
            disk,
        }
    }
}

/// Waits up to `max_wait` for a start to finish. If the sandbox is running, checks that the sandbox
/// agent answers, which also resets the idle timer.
async fn verified_sandbox(
    control: &Control,
    caller: &Caller,
    id: &SandboxId,
    max_wait: Duration,
) -> sandgate_control::Result<Sandbox> {
    let sandbox = control.records.settled(caller, id, Some(max_wait)).await?;
    if sandbox.state() != State::Running {
        return Ok(sandbox);
    }
    match async { control.sandboxes.handle(caller, id).await?.touch().await }.await {
        Err(Error::WrongState { .. }) => control.records.get(caller, id).await,
        touch => touch.and(Ok(sandbox)),
    }
}

impl Status {
    pub(super) fn of(sandbox: Sandbox) -> Self {
        let deleted_at = sandbox.ended_at().filter(|_| sandbox.kept_until().is_none());
        let deletion = deleted_at.map(|at| Change::new(RockState::Stopped, RockState::Deleted, at));
        let change = |&Transition { from, to, at }| Change::new(from.into(), to.into(), at);
        let history = sandbox.history.iter().map(change).chain(deletion);
        let phase = Phase::of(&sandbox);
        let tag = |tag: &Option<String>| tag.as_deref().unwrap_or(UNTAGGED).to_owned();
        Self {
            machine: Machine::of(&sandbox),
            state: deleted_at.map_or(sandbox.state().into(), |_| RockState::Deleted),
            is_alive: sandbox.state() == State::Running,
            status: [("image_pull", phase.clone()), ("docker_run", phase)].into(),
            port_mapping: BTreeMap::new(),
            user_id: tag(&sandbox.tags.user),
            experiment_id: tag(&sandbox.tags.experiment),
            namespace: tag(&sandbox.tags.namespace),
            num_gpus: Some(sandbox.spec.resources.gpus).filter(|gpus| *gpus > 0),
            gateway_version: env!("CARGO_PKG_VERSION"),
            swe_rex_version: env!("CARGO_PKG_VERSION"),
            create_time: time(sandbox.created_at),
            start_time: sandbox.started_at.map(time),
            stop_time: sandbox.ended_at().map(time),
            delete_time: deleted_at.map(time),
            auto_stop_time: None,
            auto_delete_time: sandbox.kept_until().map(time),
            archive_time: None,
            auto_archive_time: None,
            state_history: history.filter(|change| change.from_state != change.to_state).collect(),
            accelerator_type: sandbox.spec.resources.gpu_model,
            image: sandbox.image,
        }
    }
}

impl Phase {
    fn of(sandbox: &Sandbox) -> Self {
        let detail = sandbox.detail.clone();
        let did_not_start = sandbox.start_was_cut_short || sandbox.started_at.is_none();
        let (status, message) = match sandbox.state() {
            State::Queued => ("waiting", detail.map(|cause| format!("queued, since {cause}"))),
            State::Starting => ("running", detail),
            _ if did_not_start => ("failed", detail),
            _ => ("success", Some(sandbox.placement.limitations.join("; "))),
        };
        let message = message.filter(|message| !message.is_empty());
        Self { status, message: message.unwrap_or_else(|| status.to_owned()) }
    }
}

impl Change {
    fn new(from_state: RockState, to_state: RockState, at: Timestamp) -> Self {
        let event = match to_state {
            RockState::Pending => "restart",
            RockState::Running => "alive",
            RockState::Stopped => "stop",
            RockState::Deleted => "delete",
        };
        Self { from_state, to_state, event, timestamp: time(at) }
    }
}

impl From<State> for RockState {
    fn from(state: State) -> Self {
        match state {
            State::Queued | State::Starting => Self::Pending,
            State::Running => Self::Running,
            State::Paused | State::Stopped | State::Failed => Self::Stopped,
        }
    }
}
