//! Background processes.

use std::{collections::BTreeMap, num::NonZeroU16, time::SystemTime};

use axum::http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use sandgate_link::calls::{self, Input, ProcessSpec, Program, Selector, TerminalSize};
use sandgate_model::Seconds;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    exec::{CommandLine, Encoding, Exit},
    start::Idempotency,
};
use crate::{
    auth::{RunningSandbox, SandboxPath},
    error::{ApiError, Problem, Result},
    extract::{Json, Path, Query, idempotency_key},
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"command": "cat", "terminal": {"columns": 80, "rows": 24}, "tag": "demo"}))]
pub(super) struct StartProcess {
    command: CommandLine,
    /// Seconds until the process and all its descendants are killed. No limit by default.
    timeout_s: Option<Seconds>,
    cwd: Option<String>,
    env: Option<BTreeMap<String, String>>,
    /// A name or `uid[:gid]`.
    user: Option<String>,
    /// Lets `tag:NAME` be used in place of the process's id, until a later process takes the same tag.
    tag: Option<String>,
    /// Keeps standard input open for `/input`. It is otherwise `/dev/null`.
    #[serde(default)]
    stdin: bool,
    /// Runs the process on a terminal, which accepts input and reports all output as `stdout`.
    terminal: Option<Terminal>,
    /// If true, the process blocks for up to ten seconds instead of dropping output before the first read.
    #[serde(default)]
    await_reader: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"columns": 120, "rows": 40}))]
pub(super) struct Terminal {
    #[schema(value_type = u16, minimum = 1)]
    columns: NonZeroU16,
    #[schema(value_type = u16, minimum = 1)]
    rows: NonZeroU16,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Process {
    id: String,
    /// Null if the program could not be started.
    pid: Option<u32>,
    tag: Option<String>,
    command: CommandLine,
    #[schema(value_type = String, format = DateTime)]
    started_at: Timestamp,
    /// Null while the process is running.
    exit: Option<ProcessExit>,
    stdout_bytes: u64,
    stderr_bytes: u64,
}

#[derive(Serialize, ToSchema)]
pub(super) struct ProcessExit {
    #[serde(flatten)]
    ending: Exit,
    duration_ms: f64,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Processes {
    processes: Vec<Process>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct ProcessPath {
    /// The process's id, or `tag:NAME`.
    #[param(example = "tag:demo")]
    process: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Wait {
    /// How many seconds to wait for the process to end. 0 by default.
    #[param(value_type = Option<f64>)]
    wait_s: Option<Seconds>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"data": "hello\n"}))]
pub(super) struct ProcessInput {
    #[serde(default)]
    data: String,
    encoding: Option<Encoding>,
    /// Closes standard input afterwards. To a terminal, send `\u0004` instead.
    #[serde(default)]
    close: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"signal": "TERM"}))]
pub(super) struct SendSignal {
    /// `HUP`, `INT`, `QUIT`, `KILL`, `USR1`, `USR2`, `TERM`, `CONT` or `STOP`.
    signal: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Signalled {
    was_running: bool,
}

/// Start a process
///
/// Responds at once. The process keeps running if the caller disconnects or the gateway restarts,
/// and is never started twice. If the program is missing, the process exits with 127.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/processes", tag = "Processes", operation_id = "start_process",
    params(SandboxPath, Idempotency), request_body = StartProcess,
    responses((status = CREATED, description = "The process", body = Process), Problem),
)]
pub(super) async fn start(
    RunningSandbox(sandbox): RunningSandbox,
    headers: HeaderMap,
    Json(start): Json<StartProcess>,
) -> Result<(StatusCode, Json<Process>)> {
    let spec = ProcessSpec {
        program: start.command.into(),
        cwd: start.cwd,
        env: start.env.unwrap_or_default(),
        user: start.user,
        tag: start.tag,
        input: match start.terminal {
            Some(terminal) => Input::Terminal(terminal.into()),
            None if start.stdin => Input::Pipe,
            None => Input::Nothing,
        },
        timeout: start.timeout_s.map(Into::into),
    };
    let key = idempotency_key(&headers);
    let process = sandbox.start_process(spec, start.await_reader, key.as_deref()).await?;
    Ok((StatusCode::CREATED, Json(process.into())))
}

/// List processes
///
/// Lists the running processes and the last 1024 that ended, oldest first.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/processes", tag = "Processes", operation_id = "list_processes", params(SandboxPath),
    responses((status = OK, description = "The processes", body = Processes), Problem),
)]
pub(super) async fn list(RunningSandbox(sandbox): RunningSandbox) -> Result<Json<Processes>> {
    let processes = sandbox.list_processes().await?;
    Ok(Json(Processes { processes: processes.into_iter().map(Into::into).collect() }))
}

/// Wait for a process
///
/// Responds as soon as the process has ended, or after `wait_s` with `exit` still null.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/processes/{process}", tag = "Processes", operation_id = "wait_for_process",
    params(SandboxPath, ProcessPath, Wait),
    responses((status = OK, description = "The process", body = Process), Problem),
)]
pub(super) async fn get(
    RunningSandbox(sandbox): RunningSandbox,
    Path(process): Path<ProcessPath>,
    Query(Wait { wait_s }): Query<Wait>,
) -> Result<Json<Process>> {
    let wait = wait_s.map(Into::into).unwrap_or_default();
    Ok(Json(sandbox.wait_process(process.into(), wait).await?.into()))
}

/// Write to a process
///
/// Responds once all the data has been written to the process's pipe or terminal.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/processes/{process}/input", tag = "Processes", operation_id = "write_input",
    params(SandboxPath, ProcessPath, Idempotency), request_body = ProcessInput,
    responses((status = NO_CONTENT, description = "The data was written"), Problem),
)]
pub(super) async fn input(
    RunningSandbox(sandbox): RunningSandbox,
    Path(process): Path<ProcessPath>,
    headers: HeaderMap,
    Json(input): Json<ProcessInput>,
) -> Result<StatusCode> {
    let data = input.encoding.unwrap_or_default().decode("data", input.data)?;
    let key = idempotency_key(&headers);
    sandbox.write_input(process.into(), data, input.close, key.as_deref()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resize a terminal
///
/// The program in its foreground gets `SIGWINCH`.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/processes/{process}/resize", tag = "Processes", operation_id = "resize_terminal",
    params(SandboxPath, ProcessPath), request_body = Terminal,
    responses((status = NO_CONTENT, description = "The terminal was resized"), Problem),
)]
pub(super) async fn resize(
    RunningSandbox(sandbox): RunningSandbox,
    Path(process): Path<ProcessPath>,
    Json(terminal): Json<Terminal>,
) -> Result<StatusCode> {
    sandbox.resize_terminal(process.into(), terminal.into()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Signal a process
///
/// The signal goes to the process group. `KILL` reaches all the process's descendants, even after
/// the process has ended.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/processes/{process}/signal", tag = "Processes", operation_id = "signal_process",
    params(SandboxPath, ProcessPath), request_body = SendSignal,
    responses((status = OK, description = "Sent", body = Signalled), Problem),
)]
pub(super) async fn signal(
    RunningSandbox(sandbox): RunningSandbox,
    Path(process): Path<ProcessPath>,
    Json(SendSignal { signal }): Json<SendSignal>,
) -> Result<Json<Signalled>> {
    let was_running = sandbox.signal_process(process.into(), signal_number(&signal)?).await?;
    Ok(Json(Signalled { was_running }))
}

/// Linux's numbers, whatever the gateway runs on.
fn signal_number(name: &str) -> Result<i32> {
    const SIGNALS: [(&str, i32); 9] = [
        ("HUP", 1),
        ("INT", 2),
        ("QUIT", 3),
        ("KILL", 9),
        ("USR1", 10),
        ("USR2", 12),
        ("TERM", 15),
        ("CONT", 18),
        ("STOP", 19),
    ];
    let name = name.trim().to_ascii_uppercase();
    let known = SIGNALS.iter().find(|(known, _)| *known == name.trim_start_matches("SIG"));
    let names = || SIGNALS.map(|(name, _)| name).join(", ");
    let unknown = || ApiError::invalid("signal", format_args!("expected one of {}", names()));
    known.map(|(_, number)| *number).ok_or_else(unknown)
}

/// Converts a time reported by a sandbox, which may be out of range.
pub(super) fn timestamp(time: SystemTime) -> Timestamp {
    time.try_into().unwrap_or(Timestamp::MAX)
}

impl From<ProcessPath> for Selector {
    fn from(ProcessPath { process }: ProcessPath) -> Self {
        process.strip_prefix("tag:").map(|tag| Self::Tag(tag.into())).unwrap_or(Self::Id(process))
    }
}

impl From<Terminal> for TerminalSize {
    fn from(Terminal { columns, rows }: Terminal) -> Self {
        Self { columns: columns.get(), rows: rows.get() }
    }
}

impl From<calls::Process> for Process {
    fn from(process: calls::Process) -> Self {
        Self {
            id: process.id,
            pid: process.pid,
            tag: process.spec.tag,
            command: match process.spec.program {
                Program::Script(script) => CommandLine::Script(script),
                Program::Argv(argv) => CommandLine::Argv(argv),
            },
            started_at: timestamp(process.started_at),
            exit: process.exit.map(Into::into),
            stdout_bytes: process.written.stdout,
            stderr_bytes: process.written.stderr,
        }
    }
}

impl From<calls::Exit> for ProcessExit {
    fn from(exit: calls::Exit) -> Self {
        Self { ending: exit.ending.into(), duration_ms: exit.duration.as_micros() as f64 / 1000.0 }
    }
}
