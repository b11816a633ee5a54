//! One command, outside any session.

use std::{collections::BTreeMap, time::Duration};

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
    response::Response,
};
use sandgate_control::Command;
use sandgate_link::calls::{Ending, Outcome, Program};
use sandgate_model::{SandboxId, Seconds};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    envelope::{Envelope, FailureFormat},
    keep_alive::{KEEP_ALIVE_INTERVAL, with_keep_alive},
};
use crate::{
    App,
    auth::Authorized,
    error::ApiError,
    extract::{Json, idempotency_key},
    reply::Text,
};

pub(super) const OUT_OF_MEMORY: &str = "killed: the sandbox ran out of memory";
pub(super) const OUT_OF_DISK: &str = "killed: the sandbox is over its disk limit";

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Execute, example = json!({"sandbox_id": "demo", "command": ["echo", "hello"]}))]
pub(super) struct Execute {
    sandbox_id: SandboxId,
    command: CommandLine,
    /// Seconds. 1200 if left out; `null` sets no limit.
    #[serde(default = "default_timeout")]
    timeout: Option<Seconds>,
    cwd: Option<String>,
    /// Variables that add to or override the image's.
    env: Option<BTreeMap<String, String>>,
    /// If true, a list in `command` becomes the arguments of `sh -c`.
    shell: Option<bool>,
    /// If true, a non-zero exit code gives a Failed envelope.
    check: Option<bool>,
    /// A prefix for the error message when `check` fails.
    error_msg: Option<String>,
}

/// Text for `sh`, or a program and its arguments.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
#[schema(as = rock::Words)]
enum CommandLine {
    Text(String),
    List(Vec<String>),
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Executed)]
pub(super) struct Executed {
    #[schema(value_type = String)]
    stdout: Text,
    #[schema(value_type = String)]
    stderr: Text,
    /// The negated signal number after a signal, and -1 after a timeout.
    exit_code: i32,
}

fn default_timeout() -> Option<Seconds> {
    Some(Seconds::new(1200))
}

/// Run a command
///
/// A missing program is exit code 127, a bad `cwd` 126 and a timeout -1, each with the reason on
/// stderr. A fault of the gateway or the backend is a Failed envelope, never an exit code.
#[utoipa::path(
    post, path = "/execute", request_body = Execute,
    responses((status = OK, description = "Its output and exit code", body = Envelope<Executed>)),
)]
pub(super) async fn execute(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(execute): Json<Execute>,
) -> Response {
    let Execute { sandbox_id, command, timeout, cwd, env, shell, check, error_msg } = execute;
    let timeout = timeout.map(Duration::from);
    let program = match command {
        CommandLine::Text(script) => Program::Script(script),
        CommandLine::List(words) if shell == Some(true) => {
            Program::Argv(["sh".into(), "-c".into()].into_iter().chain(words).collect())
        }
        CommandLine::List(argv) => Program::Argv(argv),
    };
    let (env, idempotency_key) = (env.unwrap_or_default(), idempotency_key(&headers));
    let command = Command { program, cwd, env, user: None, stdin: None, timeout, idempotency_key };
    let call = async move {
        let sandbox = app.control.sandboxes.handle(&caller, &sandbox_id).await?;
        let outcome = sandbox.execute(command).await?;
        let executed = Executed::new(&outcome, timeout);
        if check == Some(true) && executed.exit_code != 0 {
            let output = executed.stdout.followed_by(executed.stderr);
            return Err(failed_check(error_msg, outcome.ending, executed.exit_code, "", output));
        }
        Ok(Envelope::of(executed))
    };
    with_keep_alive(KEEP_ALIVE_INTERVAL, FailureFormat::Plain, call).await
}

impl Executed {
    fn new(outcome: &Outcome, timeout: Option<Duration>) -> Self {
        let (exit_code, reason) = match outcome.ending {
            Ending::Exited(code) => (code, None),
            Ending::SyntaxError => (2, None),
            Ending::Signaled(signal) => (signal.saturating_neg(), None),
            Ending::OutOfMemory => (-9, Some(OUT_OF_MEMORY.to_owned())),
            Ending::OutOfDisk => (-25, Some(OUT_OF_DISK.to_owned())),
            Ending::Timeout => (-1, Some(timed_out(timeout))),
        };
        let mut stderr = Text::new(outcome.stderr.clone());
        if let Some(reason) = reason {
            let gap =
                if outcome.stderr.last().is_none_or(|last| *last == b'\n') { "" } else { "\n" };
            stderr = stderr.followed_by(Text::new(format!("{gap}sandgate: {reason}\n")));
        }
        Self { stdout: Text::new(outcome.stdout.clone()), stderr, exit_code }
    }
}

pub(super) fn timed_out(timeout: Option<Duration>) -> String {
    format!("timeout after {} s", timeout.unwrap_or_default().as_secs_f64())
}

pub(super) fn failed_check(
    preface: Option<String>,
    ending: Ending,
    exit_code: i32,
    reason: &str,
    output: Text,
) -> ApiError {
    let code = match ending {
        Ending::Timeout => "timeout",
        Ending::OutOfMemory => "out_of_memory",
        Ending::OutOfDisk => "out_of_disk",
        _ => "command_failed",
    };
    let failed = format!("command failed with exit code {exit_code}");
    let parts = [&preface.unwrap_or_default(), &failed, reason];
    let cause = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(": ");
    failed_command(code, &cause, output)
}

/// A Failed envelope has no result, so the output goes into its error.
pub(super) fn failed_command(code: &'static str, cause: &str, output: Text) -> ApiError {
    let message = format!("{cause}; its output:\n");
    ApiError { output, ..ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, code, message) }
}
