//! Writes, commands and reads in one round trip.

use std::collections::BTreeMap;

use axum::http::HeaderMap;
use sandgate_control::Error;
use sandgate_link::calls::{self, ActionOutcome};
use sandgate_model::Seconds;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    exec::{CommandLine, DEFAULT_TIMEOUT, Encoding, Execution},
    start::Idempotency,
};
use crate::{
    auth::{RunningSandbox, SandboxPath},
    error::{ApiError, Problem, Result},
    extract::{Json, idempotency_key},
    reply::Text,
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"actions": [
    {"write": {"path": "/tmp/names", "content": "b\na\n"}},
    {"exec": {"command": "sort /tmp/names > /tmp/sorted"}},
    {"read": {"path": "/tmp/sorted"}},
]}))]
pub(super) struct Step {
    #[schema(max_items = 256)]
    actions: Vec<Action>,
    /// The user that runs the commands and owns new files.
    user: Option<String>,
    /// The encoding of command output and of the files that are read.
    output_encoding: Option<Encoding>,
}

/// One action. Its fields are the same as in the standalone write, exec and read calls.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Action {
    Write {
        path: String,
        content: String,
        encoding: Option<Encoding>,
    },
    Exec {
        command: CommandLine,
        timeout_s: Option<Seconds>,
        cwd: Option<String>,
        env: Option<BTreeMap<String, String>>,
        session: Option<String>,
    },
    Read {
        path: String,
    },
}

#[derive(Serialize, ToSchema)]
pub(super) struct StepResults {
    /// Every action was carried out, and every command exited with 0.
    ok: bool,
    /// A result for each action, up to the first action that failed.
    results: Vec<ActionResult>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ActionResult {
    Write {
        bytes: u64,
    },
    Exec(Execution),
    Read {
        #[schema(value_type = String)]
        content: Text,
    },
    /// The error that the action would have returned as a standalone call.
    Error {
        code: &'static str,
        detail: String,
    },
}

/// Run a step
///
/// Carries out writes, commands and reads in order, in one round trip to the sandbox. It stops at the
/// first action that is refused or does not exit with 0. No step is run twice.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/steps", tag = "Commands", params(SandboxPath, Idempotency), request_body = Step,
    responses((status = OK, description = "The results of the actions that ran", body = StepResults), Problem),
)]
pub(super) async fn step(
    RunningSandbox(sandbox): RunningSandbox,
    headers: HeaderMap,
    Json(step): Json<Step>,
) -> Result<Json<StepResults>> {
    let encoding = step.output_encoding.unwrap_or_default();
    let actions = step.actions.into_iter().enumerate().map(|(index, action)| action.check(index));
    let key = idempotency_key(&headers);
    let results = sandbox.step(actions.collect::<Result<_>>()?, step.user, key.as_deref()).await?;
    let ok = results.iter().all(|result| result.as_ref().is_ok_and(ActionOutcome::succeeded));
    let results = results.into_iter().map(|result| match result {
        Ok(ActionOutcome::Wrote(bytes)) => ActionResult::Write { bytes },
        Ok(ActionOutcome::Ran(outcome)) => ActionResult::Exec(Execution::new(outcome, encoding)),
        Ok(ActionOutcome::Read(content)) => {
            ActionResult::Read { content: encoding.encode(content) }
        }
        Err(refusal) => {
            let error = Error::from(refusal);
            ActionResult::Error { code: error.code(), detail: error.to_string() }
        }
    });
    Ok(Json(StepResults { ok, results: results.collect() }))
}

impl Action {
    fn check(self, index: usize) -> Result<calls::Action> {
        let field = |name| format!("actions[{index}].{name}");
        Ok(match self {
            Self::Write { path, content, encoding } => {
                let data = encoding.unwrap_or_default().decode(&field("write.content"), content)?;
                calls::Action::Write { path, data }
            }
            Self::Read { path } => calls::Action::Read { path },
            Self::Exec { command, timeout_s, cwd, env, session } => {
                let timeout = Some(timeout_s.unwrap_or(DEFAULT_TIMEOUT).into());
                let env = env.unwrap_or_default();
                match (session, command) {
                    (None, command) => {
                        calls::Action::Execute { program: command.into(), cwd, env, timeout }
                    }
                    (Some(name), CommandLine::Script(script)) => {
                        let command = super::exec::with_cwd_and_env(script, cwd, &env)?;
                        calls::Action::RunInSession { name, command, timeout }
                    }
                    (Some(_), CommandLine::Argv(_)) => {
                        let field = field("exec.command");
                        return Err(ApiError::invalid(&field, "a session takes a string"));
                    }
                }
            }
        })
    }
}
