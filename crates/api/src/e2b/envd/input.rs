//! What is sent to a running process: input, signals and the size of its terminal.

use axum::{http::HeaderMap, response::Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::stream;
use sandgate_control::{Error, Handle};
use sandgate_link::{
    Refusal, RefusalKind,
    calls::{Selector, TerminalSize},
};
use serde::Deserialize;
use utoipa::ToSchema;

use super::{
    access::{Envd, EnvdHeaders},
    frame::Frame,
    rpc::{self, Empty, Frames, RpcFailure},
};
use crate::{
    error::{ApiError, Result},
    extract::Json,
};

#[derive(Clone, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::ProcessSelector)]
pub(super) enum ProcessSelector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::SelectedProcess, example = json!({"process": {"tag": "demo"}}))]
pub(super) struct Selected {
    pub process: ProcessSelector,
}

/// The input, in base64.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::ProcessInput)]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::SendInput, example = json!({"process": {"tag": "demo"}, "input": {"stdin": "aGVsbG8K"}}))]
pub(super) struct SendInput {
    process: ProcessSelector,
    input: Input,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum StreamInput {
    Start(Selected),
    Data { input: Input },
    Keepalive {},
}

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::SendSignal, example = json!({"process": {"tag": "demo"}, "signal": "SIGNAL_SIGTERM"}))]
pub(super) struct SendSignal {
    process: ProcessSelector,
    #[schema(inline)]
    signal: Signal,
}

#[derive(Deserialize, ToSchema)]
enum Signal {
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill = 9,
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate = 15,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::Update, example = json!({"process": {"tag": "terminal"}, "pty": {"size": {"cols": 100, "rows": 30}}}))]
pub(super) struct Update {
    process: ProcessSelector,
    #[schema(inline)]
    pty: Terminal,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::Terminal)]
pub(super) struct Terminal {
    #[serde(default)]
    #[schema(inline)]
    size: Size,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

/// Send input
///
/// Responds once all the input has been written to the process.
#[utoipa::path(
    post, path = "/process.Process/SendInput", tag = "E2B envd", operation_id = "e2b_send_input", security(()),
    params(EnvdHeaders), request_body = SendInput, responses((status = OK, description = "Sent", body = Empty), RpcFailure),
)]
pub(super) async fn send(
    envd: Envd,
    Json(SendInput { process, input }): Json<SendInput>,
) -> Result<Json<Empty>> {
    input.write(&envd.sandbox, process).await?;
    Ok(Json(Empty {}))
}

/// Stream input
///
/// The body is Connect frames: `{start: {process}}`, then any number of `{data: {input}}`, which arrive in
/// order. The process's input stays open afterwards.
#[utoipa::path(
    post, path = "/process.Process/StreamInput", tag = "E2B envd", operation_id = "e2b_stream_input", security(()),
    params(EnvdHeaders),
    request_body(
        content = String, content_type = "application/connect+json",
        example = json!(rpc::example(&[r#"{"start":{"process":{"tag":"demo"}}}"#, r#"{"data":{"input":{"stdin":"aGVsbG8K"}}}"#])),
    ),
    responses((status = OK, description = "All input was sent", body = String, content_type = "application/connect+json"), RpcFailure),
)]
pub(super) async fn stream(envd: Envd, headers: HeaderMap, mut frames: Frames) -> Result<Response> {
    let mut selected = None;
    while let Some(message) = frames.next().await? {
        match (message, &selected) {
            (StreamInput::Start(Selected { process }), _) => selected = Some(process),
            (StreamInput::Data { input }, Some(process)) => {
                input.write(&envd.sandbox, process.clone()).await?
            }
            (StreamInput::Data { .. }, None) => {
                return Err(ApiError::invalid("data", "`start` must come first"));
            }
            (StreamInput::Keepalive {}, _) => {}
        }
    }
    Ok(rpc::reply(&headers, None, "{}", stream::iter([Ok(Frame::json(&Empty {}))])))
}

/// Close a process's input
///
/// Safe to repeat. A terminal's input cannot be closed; send byte 4 (Ctrl-D) instead.
#[utoipa::path(
    post, path = "/process.Process/CloseStdin", tag = "E2B envd", operation_id = "e2b_close_stdin", security(()),
    params(EnvdHeaders), request_body = Selected, responses((status = OK, description = "Closed", body = Empty), RpcFailure),
)]
pub(super) async fn close(
    envd: Envd,
    Json(Selected { process }): Json<Selected>,
) -> Result<Json<Empty>> {
    envd.sandbox.write_input(process.into(), Bytes::new(), true, None).await?;
    Ok(Json(Empty {}))
}

/// Signal a process
///
/// `SIGTERM` goes to the process group. `SIGKILL` goes to the process and all its descendants. If
/// the process has ended, the call fails with `not_found`.
#[utoipa::path(
    post, path = "/process.Process/SendSignal", tag = "E2B envd", operation_id = "e2b_send_signal", security(()),
    params(EnvdHeaders), request_body = SendSignal, responses((status = OK, description = "Sent", body = Empty), RpcFailure),
)]
pub(super) async fn signal(
    envd: Envd,
    Json(SendSignal { process, signal }): Json<SendSignal>,
) -> Result<Json<Empty>> {
    let was_running = envd.sandbox.signal_process(process.into(), signal as i32).await?;
    let ended = || Error::from(Refusal::new(RefusalKind::NotFound, "the process has ended")).into();
    was_running.then_some(Json(Empty {})).ok_or_else(ended)
}

/// Resize a terminal
///
/// The process must have been started with `pty`.
#[utoipa::path(
    post, path = "/process.Process/Update", tag = "E2B envd", operation_id = "e2b_resize_terminal", security(()),
    params(EnvdHeaders), request_body = Update, responses((status = OK, description = "The terminal was resized", body = Empty), RpcFailure),
)]
pub(super) async fn resize(
    envd: Envd,
    Json(Update { process, pty }): Json<Update>,
) -> Result<Json<Empty>> {
    envd.sandbox.resize_terminal(process.into(), pty.into()).await?;
    Ok(Json(Empty {}))
}

impl Input {
    async fn write(self, sandbox: &Handle, process: ProcessSelector) -> Result<()> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        let data =
            BASE64_STANDARD.decode(text).map_err(|cause| ApiError::invalid("input", cause))?;
        Ok(sandbox.write_input(process.into(), data.into(), false, None).await?)
    }
}

impl From<ProcessSelector> for Selector {
    fn from(selector: ProcessSelector) -> Self {
        match selector {
            ProcessSelector::Pid(pid) => Self::Pid(pid),
            ProcessSelector::Tag(tag) => Self::Tag(tag),
        }
    }
}

impl From<Terminal> for TerminalSize {
    fn from(Terminal { size }: Terminal) -> Self {
        Self { columns: size.cols, rows: size.rows }
    }
}
