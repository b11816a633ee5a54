//! What one sandbox cost, and what happened to it.

use axum::extract::State;
use jiff::Timestamp;
use sandgate_control::{Interval, PastOperation};
use sandgate_model::{Money, Seconds, Transition};
use serde::Serialize;
use utoipa::ToSchema;

use super::view::SandboxView;
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::{Problem, Result},
    extract::{Json, Path},
};

#[derive(Serialize, ToSchema)]
pub(super) struct Receipt {
    sandbox: SandboxView,
    /// Each billed interval, at the price that applied then.
    charges: Vec<Charge>,
    /// The sandbox's last 64 state changes and last 200 calls, oldest first.
    timeline: Vec<Event>,
}

#[derive(Serialize, ToSchema)]
struct Charge {
    backend: String,
    #[schema(value_type = String, format = DateTime)]
    from: Timestamp,
    /// Null while the interval is open.
    #[schema(value_type = Option<String>, format = DateTime)]
    to: Option<Timestamp>,
    billed_s: Seconds,
    /// The part with a call or a command in flight.
    busy_s: Seconds,
    usd_per_hour: Money,
    cost_usd: Money,
}

#[derive(Serialize, ToSchema)]
struct Event {
    #[schema(value_type = String, format = DateTime)]
    at: Timestamp,
    #[serde(flatten)]
    what: Happening,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Happening {
    Change { state: sandgate_model::State },
    Call { operation: String, outcome: String, duration_ms: f64, bytes: u64 },
}

/// Get a sandbox's receipt
///
/// Shows the sandbox's cost by interval, and its timeline. Never includes commands, output or file names.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/receipt", tag = "Usage", params(SandboxPath),
    responses((status = OK, description = "The receipt so far", body = Receipt), Problem),
)]
pub(super) async fn receipt(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
) -> Result<Json<Receipt>> {
    let receipt = app.control.usage.receipt(&caller, &id).await?;
    let calls = receipt.latest_operations.into_iter().map(Event::from);
    let mut timeline = Vec::from_iter(calls.chain(receipt.sandbox.history.iter().map(Event::from)));
    timeline.sort_by_key(|event| event.at);
    let charges = receipt.intervals.into_iter().map(Charge::from).collect();
    Ok(Json(Receipt { sandbox: receipt.sandbox.into(), charges, timeline }))
}

impl From<Interval> for Charge {
    fn from(interval: Interval) -> Self {
        let end = interval.ended_at.unwrap_or_else(Timestamp::now).max(interval.started_at);
        let billed = end.duration_since(interval.started_at).unsigned_abs();
        Self {
            backend: interval.backend,
            from: interval.started_at,
            to: interval.ended_at,
            billed_s: Seconds(billed),
            busy_s: Seconds(interval.busy.min(billed)),
            usd_per_hour: interval.rate.per_hour,
            cost_usd: interval.rate.cost(billed),
        }
    }
}

impl From<&Transition> for Event {
    fn from(transition: &Transition) -> Self {
        Self { at: transition.at, what: Happening::Change { state: transition.to } }
    }
}

impl From<PastOperation> for Event {
    fn from(PastOperation { at, kind, outcome, duration, bytes }: PastOperation) -> Self {
        let duration_ms = duration.as_micros() as f64 / 1000.0;
        Self { at, what: Happening::Call { operation: kind, outcome, duration_ms, bytes } }
    }
}
