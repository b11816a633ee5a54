//! Commands, alone or in a shell session.

use std::collections::BTreeMap;

use axum::http::{HeaderMap, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use sandgate_control::{Command, SessionCommand};
use sandgate_link::calls::{Ending, Env, Outcome, Program, SessionOptions};
use sandgate_model::Seconds;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::start::Idempotency;
use crate::{
    auth::{RunningSandbox, SandboxPath},
    error::{ApiError, Problem, Result},
    extract::{Json, Path, idempotency_key},
    reply::Text,
};

/// Keeps a hung command from blocking its caller for the sandbox's whole lifetime.
pub(super) const DEFAULT_TIMEOUT: Seconds = Seconds::new(1200);

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"command": "echo hello from $(hostname)", "timeout_s": 10}))]
pub(super) struct Exec {
    command: CommandLine,
    /// Seconds until the command and all its descendants are killed. 1200 by default.
    timeout_s: Option<Seconds>,
    cwd: Option<String>,
    env: Option<BTreeMap<String, String>>,
    /// Runs the command in the named shell session, which is opened on first use. The session keeps
    /// its state, including `cwd` and `env`.
    session: Option<String>,
    /// A name or `uid[:gid]`. A session keeps the user that opened it.
    user: Option<String>,
    /// Standard input, which is otherwise `/dev/null`. Not allowed with `session`.
    stdin: Option<String>,
    output_encoding: Option<Encoding>,
}

/// Text for the shell, or a program and its arguments.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
pub(super) enum CommandLine {
    Script(String),
    Argv(Vec<String>),
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Encoding {
    /// A byte that is not UTF-8 appears as `\xff`.
    #[default]
    Text,
    Base64,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Execution {
    #[schema(value_type = String)]
    stdout: Text,
    #[schema(value_type = String)]
    stderr: Text,
    #[serde(flatten)]
    ending: Exit,
    /// True if stdout or stderr exceeded the output limit, so only its beginning and end are returned.
    truncated: bool,
    duration_ms: f64,
    /// True if the session's shell ended. The session's next command gets a new shell.
    shell_replaced: bool,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Exit {
    ended: Ended,
    /// After a signal, 128 plus its number. Null after a timeout.
    exit_code: Option<i32>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Ended {
    Exited,
    Signaled,
    Timeout,
    OutOfMemory,
    OutOfDisk,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct SessionPath {
    #[param(example = "main")]
    name: String,
}

/// Run a command
///
/// Answers when the command has exited. A fault of the gateway or the backend is an error, never an
/// exit code, and no command is run twice.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/exec", tag = "Commands", params(SandboxPath, Idempotency), request_body = Exec,
    responses((status = OK, description = "The command's exit status and output", body = Execution), Problem),
)]
pub(super) async fn exec(
    RunningSandbox(sandbox): RunningSandbox,
    headers: HeaderMap,
    Json(exec): Json<Exec>,
) -> Result<Json<Execution>> {
    let Exec { command, timeout_s, cwd, env, session, user, stdin, output_encoding } = exec;
    let (env, idempotency_key) = (env.unwrap_or_default(), idempotency_key(&headers));
    let timeout = Some(timeout_s.unwrap_or(DEFAULT_TIMEOUT).into());
    let outcome = match (session, command) {
        (None, command) => {
            let (program, stdin) = (command.into(), stdin.map(Into::into));
            sandbox
                .execute(Command { program, cwd, env, user, stdin, timeout, idempotency_key })
                .await?
        }
        (Some(_), _) if stdin.is_some() => {
            return Err(ApiError::invalid("stdin", "a session takes none"));
        }
        (Some(_), CommandLine::Argv(_)) => {
            return Err(ApiError::invalid("command", "a session takes a string"));
        }
        (Some(session), CommandLine::Script(command)) => {
            let open_with = Some(SessionOptions { user, ..SessionOptions::default() });
            let merge_output = false;
            let run = SessionCommand {
                session,
                open_with,
                command,
                merge_output,
                timeout,
                idempotency_key,
            };
            let command = with_cwd_and_env(run.command, cwd, &env)?;
            sandbox.run_in_session(SessionCommand { command, ..run }).await?
        }
    };
    Ok(Json(Execution::new(outcome, output_encoding.unwrap_or_default())))
}

/// Close a session
///
/// Ends its shell. A session that is not open is no error.
#[utoipa::path(
    delete, path = "/v1/sandboxes/{id}/sessions/{name}", tag = "Commands", params(SandboxPath, SessionPath),
    responses((status = NO_CONTENT, description = "Closed"), Problem),
)]
pub(super) async fn close_session(
    RunningSandbox(sandbox): RunningSandbox,
    Path(SessionPath { name }): Path<SessionPath>,
) -> Result<StatusCode> {
    sandbox.close_session(name).await?;
    Ok(StatusCode::NO_CONTENT)
}

impl From<CommandLine> for Program {
    fn from(command: CommandLine) -> Self {
        match command {
            CommandLine::Script(script) => Self::Script(script),
            CommandLine::Argv(argv) => Self::Argv(argv),
        }
    }
}

impl Encoding {
    pub(super) fn encode(self, bytes: impl Into<Bytes>) -> Text {
        match self {
            Self::Text => Text::new(bytes),
            Self::Base64 => Text::base64(bytes.into()),
        }
    }

    pub(super) fn decode(self, field: &str, text: String) -> Result<Bytes> {
        match self {
            Self::Text => Ok(text.into()),
            Self::Base64 => {
                // The `base64` program wraps its lines.
                let bytes =
                    BASE64_STANDARD.decode(text.split_ascii_whitespace().collect::<String>());
                bytes.map(Bytes::from).map_err(|cause| ApiError::invalid(field, cause))
            }
        }
    }
}

impl Execution {
    pub(super) fn new(outcome: Outcome, encoding: Encoding) -> Self {
        Self {
            stdout: encoding.encode(outcome.stdout),
            stderr: encoding.encode(outcome.stderr),
            ending: outcome.ending.into(),
            truncated: outcome.truncated,
            duration_ms: outcome.duration.as_micros() as f64 / 1000.0,
            shell_replaced: outcome.shell_replaced,
        }
    }
}

/// The codes are those that a shell would give.
impl From<Ending> for Exit {
    fn from(ending: Ending) -> Self {
        let (ended, exit_code) = match ending {
            Ending::Exited(code) => (Ended::Exited, Some(code)),
            Ending::SyntaxError => (Ended::Exited, Some(2)),
            Ending::Signaled(signal) => (Ended::Signaled, Some(signal.saturating_add(128))),
            Ending::OutOfMemory => (Ended::OutOfMemory, Some(137)),
            Ending::OutOfDisk => (Ended::OutOfDisk, Some(153)),
            Ending::Timeout => (Ended::Timeout, None),
        };
        Self { ended, exit_code }
    }
}

/// Wraps a session's command so that it first sets the directory and variables, and runs only if
/// that succeeds.
pub(super) fn with_cwd_and_env(command: String, cwd: Option<String>, env: &Env) -> Result<String> {
    if cwd.is_none() && env.is_empty() {
        return Ok(command);
    }
    let cd = cwd.map(|cwd| ("cd --", cwd));
    let exports = env.iter().map(|(name, value)| ("export", format!("{name}={value}")));
    let steps = cd.into_iter().chain(exports).chain([("eval", command)]);
    let steps = steps.map(|(builtin, word)| match shlex::try_quote(&word) {
        // A directory that cannot be entered is 126 outside a session too.
        Ok(word) if builtin == "cd --" => Ok(format!("{builtin} {word} || (exit 126)")),
        Ok(word) => Ok(format!("{builtin} {word}")),
        Err(cause) => Err(ApiError::invalid("command", cause)),
    });
    Ok(steps.collect::<Result<Vec<_>>>()?.join(" && "))
}
