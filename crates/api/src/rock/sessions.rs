//! Opening and closing shell sessions.

use std::collections::BTreeMap;

use axum::extract::State;
use sandgate_link::calls::SessionOptions;
use sandgate_model::SandboxId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::envelope::Envelope;
use crate::{App, auth::Authorized, error::Result, extract::Json};

const DEFAULT_SESSION: &str = "default";
pub(super) const BASH: &str = "bash";

/// The camelCase names are the TypeScript SDK's.
#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Create, example = json!({"sandbox_id": "demo", "session": "main", "env_enable": true}))]
pub(super) struct Create {
    sandbox_id: SandboxId,
    /// `default` if left out.
    session: Option<String>,
    /// If true, the session gets the image's variables. Otherwise it gets only `HOME`, `USER` and `PATH`.
    #[serde(alias = "envEnable")]
    env_enable: Option<bool>,
    env: Option<BTreeMap<String, String>>,
    /// Files to source, after `.bashrc`.
    #[serde(alias = "startupSource")]
    startup_source: Option<Vec<String>>,
    #[serde(alias = "remoteUser")]
    remote_user: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Close, example = json!({"sandbox_id": "demo", "session": "main"}))]
pub(super) struct Close {
    sandbox_id: SandboxId,
    session: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Session)]
pub(super) struct Session {
    session_type: &'static str,
    /// Empty.
    output: &'static str,
}

const SESSION: Session = Session { session_type: BASH, output: "" };

/// Open a session
///
/// Starts bash with `.bashrc` loaded, or `sh` if the image has no bash. A session that is already
/// open is left unchanged.
#[utoipa::path(
    post, path = "/create_session", request_body = Create,
    responses((status = OK, description = "The session is open", body = Envelope<Session>)),
)]
pub(super) async fn create_session(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Json(create): Json<Create>,
) -> Result<Envelope<Session>> {
    let name = or_default(create.session);
    let options = SessionOptions {
        without_image_env: create.env_enable != Some(true),
        env: create.env.unwrap_or_default(),
        startup_source: create.startup_source.unwrap_or_default(),
        user: create.remote_user.filter(|user| !user.is_empty()),
        disposable: is_disposable(&name),
    };
    app.control
        .sandboxes
        .handle(&caller, &create.sandbox_id)
        .await?
        .open_session(name, options)
        .await?;
    Ok(Envelope::of(SESSION))
}

/// Close a session
///
/// Ends the session's shell. A session that is not open is not an error.
#[utoipa::path(
    post, path = "/close_session", request_body = Close,
    responses((status = OK, description = "Closed", body = Envelope<Session>)),
)]
pub(super) async fn close_session(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Json(close): Json<Close>,
) -> Result<Envelope<Session>> {
    let sandbox = app.control.sandboxes.handle(&caller, &close.sandbox_id).await?;
    sandbox.close_session(or_default(close.session)).await?;
    Ok(Envelope::of(SESSION))
}

pub(super) fn or_default(session: Option<String>) -> String {
    session.unwrap_or_else(|| DEFAULT_SESSION.to_owned())
}

/// The SDKs open a session named `bash-{timestamp}` for each call, and never close it.
fn is_disposable(session: &str) -> bool {
    session.strip_prefix("bash-").is_some_and(|timestamp| timestamp.parse::<u128>().is_ok())
}

/// The options for opening this session on first use, or `None` if the caller must open it. The
/// TypeScript SDK 1.2.1 uses `default` without opening it. A disposable session may have been
/// evicted, and a nohup poll would read the resulting error as "the job has finished".
pub(super) fn auto_open_options(session: &str) -> Option<SessionOptions> {
    let disposable = is_disposable(session);
    let options = SessionOptions { without_image_env: true, disposable, ..Default::default() };
    (disposable || session == DEFAULT_SESSION).then_some(options)
}
