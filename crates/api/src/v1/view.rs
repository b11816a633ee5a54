//! A sandbox as `/v1` shows it.

use jiff::Timestamp;
use sandgate_model::{EndReason, Labels, Money, Sandbox, SandboxId, Seconds, State, Step};
use serde::Serialize;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
#[schema(as = Sandbox)]
pub(super) struct SandboxView {
    id: SandboxId,
    state: State,
    end_reason: Option<EndReason>,
    /// What the sandbox is waiting for, or why it ended.
    detail: Option<String>,
    /// The sandbox's backend. While the sandbox is queued, its preferred backend.
    backend: String,
    /// The backends that were passed over or tried, and why.
    route: Vec<Step>,
    image: String,
    /// The CPUs that the backend actually allocated, which are what is billed.
    cpus: f64,
    memory_bytes: u64,
    /// Null if there is no disk limit.
    disk_bytes: Option<u64>,
    gpus: u32,
    network: bool,
    /// The features that this sandbox lacks on its backend.
    limitations: Vec<String>,
    idle_timeout_s: Seconds,
    max_lifetime_s: Seconds,
    /// The name of the key that started it.
    key: Option<String>,
    user: Option<String>,
    experiment: Option<String>,
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    labels: Labels,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    started_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    ended_at: Option<Timestamp>,
    /// Time spent starting or running, so far.
    billed_s: Seconds,
    usd_per_hour: Money,
    cost_usd: Money,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Sandboxes {
    sandboxes: Vec<SandboxView>,
    /// The `cursor` for the next page. Left out on the last page.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) next_cursor: Option<String>,
}

impl From<Sandbox> for SandboxView {
    fn from(sandbox: Sandbox) -> Self {
        let (now, resources) = (Timestamp::now(), &sandbox.spec.resources);
        Self {
            ended_at: sandbox.ended_at(),
            id: sandbox.id,
            state: sandbox.phase.state(),
            end_reason: sandbox.phase.end_reason(),
            detail: sandbox.detail,
            backend: sandbox.placement.backend,
            route: sandbox.placement.route,
            image: sandbox.image,
            cpus: resources.cpus(),
            memory_bytes: resources.memory.0,
            disk_bytes: resources.disk.map(|disk| disk.0),
            gpus: resources.gpus,
            network: sandbox.spec.network,
            limitations: sandbox.placement.limitations,
            idle_timeout_s: Seconds(sandbox.spec.idle_timeout),
            max_lifetime_s: Seconds(sandbox.spec.max_lifetime),
            key: sandbox.owner,
            user: sandbox.tags.user,
            experiment: sandbox.tags.experiment,
            labels: sandbox.tags.labels,
            created_at: sandbox.created_at,
            started_at: sandbox.started_at,
            billed_s: Seconds(sandbox.meter.time_at(now)),
            usd_per_hour: sandbox.meter.rate.per_hour,
            cost_usd: sandbox.meter.cost_at(now),
        }
    }
}

impl From<Vec<Sandbox>> for Sandboxes {
    fn from(sandboxes: Vec<Sandbox>) -> Self {
        Self { sandboxes: sandboxes.into_iter().map(Into::into).collect(), next_cursor: None }
    }
}
