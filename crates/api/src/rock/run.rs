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
    envelope::{Envelope, Failure},
    execute::{OUT_OF_DISK, OUT_OF_MEMORY, failed_check, failed_command, timed_out},
    interactive::{Answer, Interaction, WaitEnd, interact},
    is_typescript,
    keep_alive::{keeping_alive, pace_within},
    sessions::{BASH, opened_on_use, or_default},
    text,
};
use crate::{
    App,
    auth::Unseated,
    error::{ApiError, Result},
    extract::{Json, idempotency_key},
    limits::Pass,
    reply::{Text, off_the_runtime},
    text::escaped,
};

const NEW_SHELL: &str = "the session's shell ended, and a fresh one takes its place";
/// The SDK polls a nohup job at once and then sleeps for 10 s, so a quick answer would make short jobs slow.
const POLL_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Run, example = json!({"sandbox_id": "demo", "command": "cd /tmp && pwd"}))]
pub(super) struct Run {
    sandbox_id: SandboxId,
    /// `default` if left out, which is opened on first use.
    session: Option<String>,
    command: String,
    /// Seconds. There is no limit by default.
    timeout: Option<Seconds>,
    check: Option<Check>,
    /// Goes before the error of a failed check.
    error_msg: Option<String>,
    /// Regular expressions. The command is interactive, and the call answers at the first match.
    expect: Option<Vec<String>>,
    /// Starts a program on a terminal or, if the session has one running, types a line into it.
    is_interactive_command: Option<bool>,
    /// Types a line into that program, and waits for it to exit.
    is_interactive_quit: Option<bool>,
}

/// What becomes of the exit code.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = rock::Check)]
enum Check {
    /// Any but 0 is a Failed envelope. The SDKs' nohup mode depends on this being the default.
    #[default]
    Raise,
    /// It is returned.
    Silent,
    /// It is null.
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
    /// Says so if the command ran out of memory or disk, or the shell was lost.
    failure_reason: String,
    /// The text that an `expect` pattern matched.
    expect_string: String,
}

/// Run a command in a session
///
/// Commands queue in order and keep the shell's state. A timeout kills what the command started and
/// is a Failed envelope with the output so far; the session lives on.
#[utoipa::path(
    post, path = "/run_in_session", request_body = Run,
    responses((status = OK, description = "Its output and exit code", body = Envelope<Observation>)),
)]
pub(super) async fn run_in_session(
    State(app): State<App>,
    Unseated(caller, pass): Unseated,
    headers: HeaderMap,
    Json(run): Json<Run>,
) -> Response {
    let pace = pace_within(run.timeout.map(Duration::from), is_typescript(&headers));
    let interactive = run.is_interactive_command == Some(true)
        || run.is_interactive_quit == Some(true)
        || run.expect.as_ref().is_some_and(|patterns| !patterns.is_empty());
    let call = async move {
        // The SDKs read any error on their `kill -0` poll as "the job has finished".
        pass.wait_for_seat().await;
        let patience = app.control.settings.outage_timeout_s.0;
        let find = || app.control.sandboxes.handle(&caller, &run.sandbox_id);
        let sandbox = wait_out(patience, find).await?;
        let observation = if interactive {
            run.on_terminal(&sandbox, &pass).await?
        } else {
            run.in_shell(&sandbox, idempotency_key(&headers), patience).await?
        };
        Ok::<_, ApiError>(Envelope::of(observation))
    };
    keeping_alive(pace, Failure::Plain, call).await
}

/// Repeats a call while the database is down, or the sandbox or its machine is at a limit. The call must do no
/// harm if it runs twice.
async fn wait_out<T, F: Future<Output = sandgate_control::Result<T>>>(
    patience: Duration,
    call: impl FnMut() -> F,
) -> sandgate_control::Result<T> {
    use RefusalKind::{Exhausted, LimitReached, MachineShortage};
    let is_passing = |error: &Error| match error {
        Error::Refused(it) => matches!(it.kind, LimitReached | Exhausted | MachineShortage),
        other => matches!(other, Error::Store(_)),
    };
    let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(50));
    let delays = delays.with_max_delay(Duration::from_secs(1)).without_max_times().with_jitter();
    let began = Instant::now();
    call.retry(delays).when(|error| is_passing(error) && began.elapsed() < patience).await
}

impl Run {
    async fn in_shell(
        self,
        sandbox: &Handle,
        key: Option<String>,
        patience: Duration,
    ) -> Result<Observation> {
        let (session, timeout) = (or_default(self.session), self.timeout.map(Duration::from));
        let polled = self.command.strip_prefix("kill -0 ");
        let is_poll = polled.is_some();
        // A poll with a timeout is TypeScript's, which takes a few silent milliseconds for the job's end.
        if let (Some(pid), None) = (polled.and_then(|pid| pid.parse().ok()), timeout) {
            sandbox.await_job(pid, POLL_PATIENCE).await;
        }
        let command = SessionCommand {
            open_with: opened_on_use(&session),
            session,
            command: self.command,
            merge_output: true,
            timeout,
            idempotency_key: key,
        };
        let Outcome { ending, stdout, shell_replaced, .. } = match is_poll {
            true => wait_out(patience, || sandbox.run_in_session(command.clone())).await?,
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

    /// As on ROCK, `check` does not apply.
    async fn on_terminal(self, sandbox: &Handle, pass: &Pass) -> Result<Observation> {
        let (session, timeout) = (or_default(self.session), self.timeout.map(Duration::from));
        let (line, expect) = (self.command, self.expect.unwrap_or_default());
        let open_with = opened_on_use(&session);
        let interaction = Interaction { session, open_with, line, expect, timeout };
        let Answer { output, until } = interact(sandbox, interaction).await?;
        pass.hold_for_reply(output.len()).await;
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
        let output = Text::new(off_the_runtime(output.len(), || text::of_session(output)));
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
