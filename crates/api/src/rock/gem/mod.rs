//! GEM environments: reinforcement-learning tasks from the `gem-llm` package, driven by `reset` and
//! `step`. Like EnvHub, these routes have no envelope.

mod environment;

use axum::{extract::State, http::HeaderMap};
use sandgate_model::SandboxId;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use self::environment::{GemCall, ask};
use super::{envelope::PlainReply, lifecycle::SandboxRef, start::Start};
use crate::{
    App,
    auth::Authorized,
    error::{ApiError, Problem, Result},
    extract::Json,
};

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Make, example = json!({"env_id": "game:Sokoban-v0-easy"}))]
pub(super) struct Make {
    env_id: String,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Reset, example = json!({"sandbox_id": "the id from make", "seed": 42}))]
pub(super) struct Reset {
    sandbox_id: SandboxId,
    seed: Option<i64>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Step, example = json!({"sandbox_id": "the id from make", "action": "\\boxed{up}"}))]
pub(super) struct Step {
    sandbox_id: SandboxId,
    action: String,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = rock::Seen)]
pub(super) struct Observation {
    observation: Value,
    info: Value,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = rock::Stepped)]
pub(super) struct Stepped {
    #[serde(flatten)]
    seen: Observation,
    reward: f64,
    terminated: bool,
    truncated: bool,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = rock::EnvIds)]
pub(super) struct EnvIds {
    env_id: Vec<String>,
}

/// Make an environment
///
/// Starts a sandbox on the configuration's `gem_image`, metered like any other, and makes the environment in it.
#[utoipa::path(
    post, path = "/make", request_body = Make,
    responses((status = OK, description = "Its sandbox", body = SandboxRef), Problem),
)]
pub(super) async fn gem_make(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(Make { env_id }): Json<Make>,
) -> Result<PlainReply<SandboxRef>> {
    let image = app.rock.gem_image.clone().ok_or_else(|| {
        let remedy = "set it under [rock] in the gateway's configuration, to an image whose python3 has `gem-llm`";
        ApiError::invalid("gem_image", remedy)
    })?;
    let request = Start::of_image(image).request(&app, &headers)?;
    let sandbox_id = environment::make(app.control, caller, request, env_id).await?;
    Ok(PlainReply::of(SandboxRef { sandbox_id }, &headers))
}

/// Reset an environment
///
/// Begins an episode.
#[utoipa::path(
    post, path = "/reset", request_body = Reset,
    responses((status = OK, description = "The first observation", body = Observation), Problem),
)]
pub(super) async fn gem_reset(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(Reset { sandbox_id, seed }): Json<Reset>,
) -> Result<PlainReply<Observation>> {
    let sandbox = app.control.sandboxes.handle(&caller, &sandbox_id).await?;
    Ok(PlainReply::of(ask(&sandbox, GemCall::Reset { seed }).await?, &headers))
}

/// Take a step
///
/// A step is never taken twice: if its reply is lost, the call fails with `outcome_unknown`.
#[utoipa::path(
    post, path = "/step", request_body = Step,
    responses((status = OK, description = "The observation and the reward", body = Stepped), Problem),
)]
pub(super) async fn gem_step(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(Step { sandbox_id, action }): Json<Step>,
) -> Result<PlainReply<Stepped>> {
    let sandbox = app.control.sandboxes.handle(&caller, &sandbox_id).await?;
    Ok(PlainReply::of(ask(&sandbox, GemCall::Step { action }).await?, &headers))
}

/// List the environments
///
/// Lists every environment id that `gem` knows. The sandbox must come from `make`.
#[utoipa::path(
    post, path = "/list", request_body(content = SandboxRef, example = json!({"sandbox_id": "the id from make"})),
    responses((status = OK, description = "Their ids", body = EnvIds), Problem),
)]
pub(super) async fn gem_list(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(SandboxRef { sandbox_id }): Json<SandboxRef>,
) -> Result<PlainReply<EnvIds>> {
    let sandbox = app.control.sandboxes.handle(&caller, &sandbox_id).await?;
    Ok(PlainReply::of(ask(&sandbox, GemCall::List).await?, &headers))
}

/// Close an environment
///
/// Stops its sandbox.
#[utoipa::path(
    post, path = "/close", request_body(content = SandboxRef, example = json!({"sandbox_id": "the id from make"})),
    responses((status = OK, description = "The sandbox has stopped", body = SandboxRef), Problem),
)]
pub(super) async fn gem_close(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(named): Json<SandboxRef>,
) -> Result<PlainReply<SandboxRef>> {
    app.control.stops.stop(&caller, &named.sandbox_id).await?;
    Ok(PlainReply::of(named, &headers))
}
