//! Starting processes and following their output.

use std::collections::BTreeMap;

use axum::{
    http::{HeaderMap, StatusCode},
    response::Response,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use sandgate_control::Error;
use sandgate_link::calls::{
    Channel, Ending, Input, Offsets, OutputEvent, Process, ProcessSpec, Program, ReadOutput,
    Selector,
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{
    access::{Envd, EnvdHeaders},
    frame::Frame,
    input::{Selected, Terminal},
    rpc::{self, Frames, RpcFailure},
};
use crate::{
    error::{ApiError, Result},
    extract::Json,
};

const KEEPALIVE: &str = r#"{"event":{"keepalive":{}}}"#;
/// The sandbox agent's exit code when the working folder cannot be entered or the file cannot be run.
const CANNOT_RUN: i32 = 126;

type Events = BoxStream<'static, sandgate_control::Result<OutputEvent>>;

#[derive(Deserialize, Serialize, ToSchema)]
#[schema(as = e2b::ProcessConfig)]
struct Config {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = e2b::Processes)]
pub(super) struct Processes {
    #[schema(inline)]
    processes: Vec<Running>,
}

#[derive(Serialize, ToSchema)]
struct Running {
    pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<String>,
    config: Config,
}

/// Start a process
///
/// The body is one Connect frame with `{process: {cmd, args, envs, cwd}, pty, tag, stdin}`. The reply's
/// frames hold its `start`, its `data` and its `end`. The process outlives this call, but is killed after
/// `Connect-Timeout-Ms`. The user name of `Authorization: Basic` says whom it runs as.
#[utoipa::path(
    post, path = "/process.Process/Start", tag = "E2B envd", operation_id = "e2b_start_process", security(()),
    params(EnvdHeaders),
    request_body(
        content = String, content_type = "application/connect+json",
        example = json!(rpc::example(&[r#"{"process":{"cmd":"echo","args":["hello"]},"tag":"hello"}"#])),
    ),
    responses((status = OK, description = "Its events", body = String, content_type = "application/connect+json"), RpcFailure),
)]
pub(super) async fn start(envd: Envd, headers: HeaderMap, frames: Frames) -> Result<Response> {
    let (Start { process, pty, tag, stdin }, context) =
        (frames.only().await?, envd.user_context().await?);
    let spec = ProcessSpec {
        program: Program::Argv([process.cmd].into_iter().chain(process.args).collect()),
        cwd: Some(context.resolve(&process.cwd.unwrap_or_default())),
        env: process.envs,
        user: context.user,
        tag,
        input: match (pty, stdin) {
            (Some(terminal), _) => Input::Terminal(terminal.into()),
            (None, Some(false)) => Input::Nothing,
            (None, Some(true) | None) => Input::Pipe,
        },
        timeout: rpc::time_limit(&headers)?,
    };
    let started = envd.sandbox.start_process(spec, true, None).await?;
    let from = Offsets::default();
    let call = ReadOutput { process: Selector::Id(started.id), from: Some(from), follow: true };
    let (process, mut events) = envd.sandbox.read_output(call).await?;
    let never_ran = process.exit.filter(|_| process.pid.is_none()).map(|exit| exit.ending);
    if never_ran == Some(Ending::Exited(CANNOT_RUN))
        && let Some(OutputEvent::Data { data, .. }) = events.try_next().await?
    {
        return Err(Error::Invalid(String::from_utf8_lossy(&data).trim().into()).into());
    }
    Ok(rpc::reply(&headers, None, KEEPALIVE, frames_of(&process, from, events)))
}

/// Connect to a process
///
/// The body is one Connect frame with `{process: {pid}}` or `{process: {tag}}`. The reply is that of
/// `Start`, with the output from now on.
#[utoipa::path(
    post, path = "/process.Process/Connect", tag = "E2B envd", operation_id = "e2b_connect_process", security(()),
    params(EnvdHeaders),
    request_body(
        content = String, content_type = "application/connect+json",
        example = json!(rpc::example(&[r#"{"process":{"tag":"hello"}}"#])),
    ),
    responses((status = OK, description = "Its events", body = String, content_type = "application/connect+json"), RpcFailure),
)]
pub(super) async fn connect(envd: Envd, headers: HeaderMap, frames: Frames) -> Result<Response> {
    let (Selected { process }, limit) = (frames.only().await?, rpc::time_limit(&headers)?);
    let call = ReadOutput { process: process.into(), from: None, follow: true };
    let (process, events) = envd.sandbox.read_output(call).await?;
    Ok(rpc::reply(&headers, limit, KEEPALIVE, frames_of(&process, process.written, events)))
}

/// List processes
///
/// Lists the background processes that are still running, whichever API started them.
#[utoipa::path(
    post, path = "/process.Process/List", tag = "E2B envd", operation_id = "e2b_list_processes", security(()),
    params(EnvdHeaders), responses((status = OK, description = "The running processes", body = Processes), RpcFailure),
)]
pub(super) async fn list(envd: Envd) -> Result<Json<Processes>> {
    let running =
        envd.sandbox.list_processes().await?.into_iter().filter(|process| process.exit.is_none());
    let processes = running.filter_map(|Process { pid, spec, .. }| {
        let mut words = match spec.program {
            Program::Argv(argv) => argv.into_iter(),
            Program::Script(text) => vec!["sh".into(), "-c".into(), text].into_iter(),
        };
        let config =
            Config { cmd: words.next()?, args: words.collect(), envs: spec.env, cwd: spec.cwd };
        Some(Running { pid: pid?, tag: spec.tag, config })
    });
    Ok(Json(Processes { processes: processes.collect() }))
}

fn frames_of(
    process: &Process,
    mut reached: Offsets,
    events: Events,
) -> BoxStream<'static, Result<Frame>> {
    let start = Frame::json(&json!({"event": {"start": {"pid": process.pid.unwrap_or_default()}}}));
    let on_terminal = matches!(process.spec.input, Input::Terminal(_));
    let rest = events.map(move |event| match event? {
        OutputEvent::Exit(exit) => end(exit.ending),
        // E2B's protocol cannot mark a gap in the output, so fail instead of returning incomplete output.
        OutputEvent::Data { channel, offset, .. } if offset != reached[channel] => {
            let message = "some of the output was lost while the sandbox could not be reached";
            Err(ApiError::new(StatusCode::BAD_GATEWAY, "output_lost", message))
        }
        OutputEvent::Data { channel, data, .. } => {
            reached[channel] = reached[channel].saturating_add(data.len() as u64);
            let name = match channel {
                _ if on_terminal => "pty",
                Channel::Stdout => "stdout",
                Channel::Stderr => "stderr",
            };
            let (opening, data) =
                (format!(r#"{{"event":{{"data":{{"{name}":""#), BASE64_STANDARD.encode(data));
            Ok(Frame::joined(&[opening.as_bytes(), data.as_bytes(), br#""}}}"#]))
        }
    });
    stream::iter([Ok(start)]).chain(rest).boxed()
}

/// The `end` event. Its status text matches envd's, which comes from Go.
fn end(ending: Ending) -> Result<Frame> {
    let (code, status) = match ending {
        Ending::Exited(code) => (code, format!("exit status {code}")),
        Ending::Signaled(9) => (-1, "signal: killed".into()),
        Ending::Signaled(15) => (-1, "signal: terminated".into()),
        Ending::Signaled(number) => (-1, format!("signal: {number}")),
        Ending::OutOfMemory => (-1, "signal: killed (out of memory)".into()),
        Ending::OutOfDisk => (-1, "signal: file size limit exceeded (out of disk)".into()),
        Ending::Timeout => {
            return Err(rpc::deadline_exceeded("the command's time is up, and it was killed"));
        }
        Ending::SyntaxError => return Err(Error::BadReply("a process has no syntax".into()).into()),
    };
    let mut end = json!({"exitCode": code, "exited": code >= 0, "status": status});
    if code != 0 {
        end["error"] = status.into();
    }
    Ok(Frame::json(&json!({"event": {"end": end}})))
}
