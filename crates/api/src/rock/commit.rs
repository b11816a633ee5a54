//! Pushing a sandbox to a registry.

use axum::{extract::State, response::Response};
use sandgate_control::Commit;
use sandgate_model::{Image, SandboxId};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    envelope::{Envelope, FailureFormat, time},
    keep_alive::{KEEP_ALIVE_INTERVAL, with_keep_alive},
    start::credentials,
};
use crate::{
    App,
    auth::{Authorized, SandboxPath},
    error::{ApiError, Result},
    extract::{Json, Path},
};

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Push, example = json!({"sandbox_id": "demo", "image_tag": "localhost:5000/demo:1"}))]
pub(super) struct Push {
    sandbox_id: SandboxId,
    image_tag: String,
    username: Option<String>,
    password: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Commit)]
pub(super) struct CommitStatus {
    sandbox_id: SandboxId,
    image_tag: String,
    /// `RUNNING`, `SUCCEEDED` or `FAILED`.
    phase: &'static str,
    started_at: String,
    completed_at: Option<String>,
    error_code: Option<&'static str>,
    error_message: Option<String>,
    /// The Python SDK up to 1.10 parses the reply as a command's result, from `exit_code`, `stdout`
    /// and `stderr`.
    exit_code: Option<i32>,
    stdout: &'static str,
    stderr: String,
}

/// Commit a sandbox to an image
///
/// Pushes the sandbox's files to a registry as an image, and responds when the push has ended. Only
/// the local backend supports this.
#[utoipa::path(
    post, path = "/commit", request_body = Push,
    responses((status = OK, description = "How the push ended", body = Envelope<CommitStatus>)),
)]
pub(super) async fn commit(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Json(push): Json<Push>,
) -> Response {
    let target = Image {
        reference: push.image_tag.trim().to_owned(),
        credentials: credentials(push.username, push.password),
        ..Image::default()
    };
    let call = async move {
        let commit = app.control.commits.push(&caller, &push.sandbox_id, target).await?;
        Ok::<_, ApiError>(Envelope::of(CommitStatus::from(commit)))
    };
    with_keep_alive(KEEP_ALIVE_INTERVAL, FailureFormat::Coded, call).await
}

/// Get a commit's status
///
/// Returns the status of the sandbox's latest commit. A commit continues if its caller disconnects.
#[utoipa::path(
    get, path = "/commit/{id}", params(SandboxPath),
    responses((status = OK, description = "The status of the push", body = Envelope<CommitStatus>)),
)]
pub(super) async fn commit_status(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(SandboxPath { id }): Path<SandboxPath>,
) -> Result<Envelope<CommitStatus>> {
    Ok(Envelope::of(app.control.commits.latest(&caller, &id).await?.into()))
}

impl From<Commit> for CommitStatus {
    fn from(commit: Commit) -> Self {
        let (phase, exit_code) = match (commit.ended_at, &commit.error) {
            (None, _) => ("RUNNING", None),
            (Some(_), None) => ("SUCCEEDED", Some(0)),
            (Some(_), Some(_)) => ("FAILED", Some(1)),
        };
        Self {
            sandbox_id: commit.sandbox,
            image_tag: commit.image,
            phase,
            started_at: time(commit.started_at),
            completed_at: commit.ended_at.map(time),
            error_code: commit.error.as_ref().map(|_| "COMMIT_FAILED"),
            exit_code,
            stdout: "",
            stderr: commit.error.clone().unwrap_or_default(),
            error_message: commit.error,
        }
    }
}
