//! Commands in a session.

use std::time::Duration;

use axum::{extract::State, http::HeaderMap, response::Response};
use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use sandgate_control::{Error, Handle, SessionCommand};
use sandgate_link::{
    RefusalKind,
    calls::{Ending, Outcome},
};
use sandgate_model::{SandboxId, Seconds};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use utoipa::ToSchema;

use super::{
    envelope::{Envelope, FailureFormat, is_typescript},
    execute::{OUT_OF_DISK, OUT_OF_MEMORY, failed_check, failed_command, timed_out},
    interactive::{Answer, Interaction, WaitEnd, interact},
    keep_alive::{keep_alive_interval, with_keep_alive},
    sessions::{BASH, auto_open_options, or_default},
    text,
};
use crate::{
    App,
    auth::Authenticated,
    error::{ApiError, Result},
    extract::{Json, idempotency_key},
    limits::RequestPermit,
    reply::{Text, block_in_place_if_large},
    text::escaped,
};

const NEW_SHELL: &str = "the session's shell ended, and a fresh one takes its place";
/// How long a poll waits for its nohup job to end. The SDK polls at once and then sleeps for 10 s,
/// so an immediate answer would make short jobs slow.
const MAX_POLL_WAIT: Duration = Duration::from_secs(2);

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Run, example = json!({"sandbox_id": "demo", "command": "cd /tmp && pwd"}))]
pub(super) struct Run {
    sandbox_id: SandboxId,
    /// The session's name. If left out, the session `default` is used, and opened if necessary.
    session: Option<String>,
    command: String,
    /// Seconds. There is no limit by default.
    timeout: Option<Seconds>,
    check: Option<Check>,
    /// A prefix for the error message when `check` fails.
    error_msg: Option<String>,
    /// Regular expressions. The command is interactive, and the call answers at the first match.
    expect: Option<Vec<String>>,
    /// Types a line into the session's interactive program, or starts the program if none is running.
    is_interactive_command: Option<bool>,
    /// Types a line into the session's interactive program, and waits for the program to exit.
    is_interactive_quit: Option<bool>,
}

/// How the exit code is reported.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = rock::Check)]
enum Check {
    /// A non-zero exit code gives a Failed envelope. The SDKs' nohup mode depends on this being the
    /// default.
    #[default]
    Raise,
    /// The exit code is returned.
    Silent,
    /// The exit code is null.
    Ignore,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Observation)]
pub(super) struct Observation {
    session_type: &'static str,
    /// stdout and stderr in the order written, trimmed, without ANSI sequences.
    #[schema(value_type = String)]
    output: Text,
    /// After a signal, 128 plus its number.
    exit_code: Option<i32>,
    /// Explains if the command ran out of memory or disk, or if the shell ended. Otherwise empty.
    failure_reason: String,
    /// The text that an `expect` pattern matched.
    expect_string: String,
}

/// Run a command in a session
///
/// Commands run in order and share the shell's state. A timeout kills the command's processes and
/// gives a Failed envelope with the output so far. The session stays open.
#[utoipa::path(
    post, path = "/run_in_session", request_body = Run,
    responses((status = OK, description = "Its output and exit code", body = Envelope<Observation>)),
)]
pub(super) async fn run_in_session(
    State(app): State<App>,
    Authenticated(caller, permit): Authenticated,
    headers: HeaderMap,
    Json(run): Json<Run>,
) -> Response {
    let interval = keep_alive_interval(run.timeout.map(Duration::from), is_typescript(&headers));
    let interactive = run.is_interactive_command == Some(true)
        || run.is_interactive_quit == Some(true)
        || run.expect.as_ref().is_some_and(|patterns| !patterns.is_empty());
    let call = async move {
        // The SDKs read any error on their `kill -0` poll as "the job has finished".
        permit.wait_for_slot().await;
        let max_wait = app.control.settings.outage_timeout_s.0;
        let find = || app.control.sandboxes.handle(&caller, &run.sandbox_id);
        let sandbox = retry_transient(max_wait, find).await?;
        let observation = if interactive {
            run.on_terminal(&sandbox, &permit).await?
        } else {
            run.in_shell(&sandbox, idempotency_key(&headers), max_wait).await?
        };
        Ok::<_, ApiError>(Envelope::of(observation))
    };
    with_keep_alive(interval, FailureFormat::Plain, call).await
}

/// Retries a call for up to `max_wait` while the database is down, or the sandbox or its machine is
/// at a limit. The call must be safe to run twice.
async fn retry_transient<T, F: Future<Output = sandgate_control::Result<T>>>(
    max_wait: Duration,
    call: impl FnMut() -> F,
) -> sandgate_control::Result<T> {
    use RefusalKind::{Exhausted, LimitReached, MachineShortage};
    let is_transient = |error: &Error| match error {
        Error::Refused(it) => matches!(it.kind, LimitReached | Exhausted | MachineShortage),
        other => matches!(other, Error::Store(_)),
    };
    let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(50));
    let delays = delays.with_max_delay(Duration::from_secs(1)).without_max_times().with_jitter();
    let began = Instant::now();
    call.retry(delays).when(|error| is_transient(error) && began.elapsed() < max_wait).await
}

impl Run {
    async fn in_shell(
        self,
        sandbox: &Handle,
        key: Option<String>,
        max_wait: Duration,
    ) -> Result<Observation> {
        let (session, timeout) = (or_default(self.session), self.timeout.map(Duration::from));
        let polled = self.command.strip_prefix("kill -0 ");
        let is_poll = polled.is_some();
        // Only the TypeScript SDK polls with a timeout. Don't delay it: it treats a few
        // milliseconds of silence as the job's end.
        if let (Some(pid), None) = (polled.and_then(|pid| pid.parse().ok()), timeout) {
            sandbox.await_job(pid, MAX_POLL_WAIT).await;
        }
        let command = SessionCommand {
            open_with: auto_open_options(&session),
            session,
            command: self.command,
            merge_output: true,
            timeout,
            idempotency_key: key,
        };
        let Outcome { ending, stdout, shell_replaced, .. } = match is_poll {
            true => retry_transient(max_wait, || sandbox.run_in_session(command.clone())).await?,
            false => sandbox.run_in_session(command).await?,
        };
        let mut observation = Observation::new(stdout, ending, timeout, shell_replaced)?;
        match (self.check.unwrap_or_default(), observation.exit_code) {
            (Check::Raise, Some(code)) if code != 0 => {
                let Observation { output, failure_reason, .. } = observation;
                return Err(failed_check(self.error_msg, ending, code, &failure_reason, output));
            }
            (Check::Ignore, _) => observation.exit_code = None,
            _ => {}
        }
        Ok(observation)
    }

    /// Runs an interactive command. As on ROCK, `check` does not apply.
    async fn on_terminal(self, sandbox: &Handle, permit: &RequestPermit) -> Result<Observation> {
        let (session, timeout) = (or_default(self.session), self.timeout.map(Duration::from));
        let (line, expect) = (self.command, self.expect.unwrap_or_default());
        let open_with = auto_open_options(&session);
        let interaction = Interaction { session, open_with, line, expect, timeout };
        let Answer { output, until } = interact(sandbox, interaction).await?;
        permit.reserve_reply(output.len()).await;
        let (ending, expect_string) = match until {
            WaitEnd::Matched(text) => (Ending::Exited(0), escaped(&text)),
            WaitEnd::Ended(ending) => (ending, String::new()),
            WaitEnd::Timeout => (Ending::Timeout, String::new()),
        };
        Ok(Observation {
            expect_string,
            ..Observation::new(output.into(), ending, timeout, false)?
        })
    }
}

impl Observation {
    /// Fails for the endings that have no exit code.
    fn new(
        output: Bytes,
        ending: Ending,
        timeout: Option<Duration>,
        shell_replaced: bool,
    ) -> Result<Self> {
        let output = Text::new(block_in_place_if_large(output.len(), || text::of_session(output)));
        let reasons = |first: Option<&str>| {
            Vec::from_iter(first.into_iter().chain(shell_replaced.then_some(NEW_SHELL))).join("; ")
        };
        let (exit_code, failure_reason) = match ending {
            Ending::Exited(code) => (code, reasons(None)),
            Ending::Signaled(signal) => (signal.saturating_add(128), reasons(None)),
            Ending::OutOfMemory => (137, reasons(Some(OUT_OF_MEMORY))),
            Ending::OutOfDisk => (153, reasons(Some(OUT_OF_DISK))),
            Ending::SyntaxError => {
                return Err(failed_command("syntax_error", "syntax error, so nothing ran", output));
            }
            Ending::Timeout => {
                return Err(failed_command("timeout", &reasons(Some(&timed_out(timeout))), output));
            }
        };
        let (exit_code, expect_string) = (Some(exit_code), String::new());
        Ok(Self { session_type: BASH, output, exit_code, failure_reason, expect_string })
    }
}
