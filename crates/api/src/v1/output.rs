//! The output of a background process.

use axum::{
    http::HeaderMap,
    response::{Response, sse::Event},
};
use futures::{StreamExt, TryStreamExt, stream};
use sandgate_link::calls::{Channel, Offsets, ReadOutput};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::{IntoParams, ToSchema};

use super::{
    events::{self, ServerEvent, event},
    exec::Encoding,
    processes::{ProcessExit, ProcessPath},
    splitter::{Part, Piece, Splitter},
};
use crate::{
    auth::{RunningSandbox, SandboxPath},
    error::{ApiError, Problem, Result},
    extract::{Json, Path, Query, header_text},
    limits::RequestPermit,
    reply::Text,
};

/// Larger than the sandbox agent's output buffer. It matters only if a workload replaces the sandbox agent.
const REPLY_LIMIT: usize = 16 << 20;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct OutputQuery {
    /// The bytes of stdout and stderr to skip, such as `120:0`.
    offset: Option<String>,
    #[param(inline)]
    encoding: Option<Encoding>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Output {
    #[schema(value_type = String)]
    stdout: Text,
    #[schema(value_type = String)]
    stderr: Text,
    /// How many bytes after the offset were lost because the output buffer was full.
    missed_bytes: u64,
    /// The `offset` for the next read.
    next_offset: String,
    /// Set if the process has ended and this is the last of its output.
    exit: Option<ProcessExit>,
}

/// Read a process's output
///
/// Returns the output so far, without waiting. The last 4 MiB of each stream are kept.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/processes/{process}/output", tag = "Processes", operation_id = "read_output",
    params(SandboxPath, ProcessPath, OutputQuery),
    responses((status = OK, description = "The output", body = Output), Problem),
)]
pub(super) async fn read(
    RunningSandbox(sandbox): RunningSandbox,
    Path(process): Path<ProcessPath>,
    Query(query): Query<OutputQuery>,
    permit: RequestPermit,
) -> Result<Json<Output>> {
    let (mut splitter, encoding) = query.splitter()?;
    let call = ReadOutput { process: process.into(), from: Some(splitter.at), follow: false };
    let (process, mut events) = sandbox.read_output(call).await?;
    let unread =
        Channel::BOTH.map(|channel| process.written[channel].saturating_sub(splitter.at[channel]));
    permit
        .reserve_reply(unread[0].saturating_add(unread[1]).min(REPLY_LIMIT as u64) as usize)
        .await;
    let (mut streams, mut missed_bytes, mut exit) = ([Vec::new(), Vec::new()], 0u64, None);
    while streams.iter().all(|stream| stream.len() < REPLY_LIMIT)
        && let Some(event) = events.try_next().await?
    {
        for piece in splitter.split(event) {
            match piece.part {
                Part::Data(channel, data) => streams[channel as usize].extend(data),
                Part::Missed(_, bytes) => missed_bytes = missed_bytes.saturating_add(bytes),
                Part::Exit(ended) => exit = Some(ended.into()),
            }
        }
    }
    let [stdout, stderr] = streams.map(|stream| encoding.encode(stream));
    Ok(Json(Output {
        stdout,
        stderr,
        missed_bytes,
        next_offset: format_offsets(splitter.at),
        exit,
    }))
}

/// Follow a process's output
///
/// Streams server-sent events until the process ends: `stdout` and `stderr` with `{data}`, `missed`
/// with `{stream, bytes}` where output was dropped, and finally `exit` or `error`. Each event's id
/// is the offset to resume from. While a reader is connected, the process blocks instead of
/// dropping output.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/processes/{process}/events", tag = "Processes", operation_id = "follow_output",
    params(SandboxPath, ProcessPath, OutputQuery, ("Last-Event-ID" = Option<String>, Header, description = "Takes the place of `offset`")),
    responses((status = OK, description = "The events", body = ServerEvent, content_type = "text/event-stream"), Problem),
)]
pub(super) async fn follow(
    RunningSandbox(sandbox): RunningSandbox,
    Path(process): Path<ProcessPath>,
    Query(query): Query<OutputQuery>,
    headers: HeaderMap,
) -> Result<Response> {
    let offset = header_text(&headers, "last-event-id").or(query.offset);
    let (mut splitter, encoding) = OutputQuery { offset, ..query }.splitter()?;
    let call = ReadOutput { process: process.into(), from: Some(splitter.at), follow: true };
    let (_, output) = sandbox.read_output(call).await?;
    let pieces = output.map_ok(move |event| stream::iter(splitter.split(event)).map(Ok));
    Ok(events::respond(pieces.try_flatten().map_ok(move |piece| piece.into_event(encoding))))
}

fn format_offsets(offsets: Offsets) -> String {
    format!("{}:{}", offsets.stdout, offsets.stderr)
}

impl OutputQuery {
    fn splitter(&self) -> Result<(Splitter, Encoding)> {
        let parse = |text: &str| {
            let (stdout, stderr) = text.split_once(':').unwrap_or((text, "0"));
            Some(Offsets { stdout: stdout.parse().ok()?, stderr: stderr.parse().ok()? })
        };
        let at = parse(self.offset.as_deref().unwrap_or("0"))
            .ok_or_else(|| ApiError::invalid("offset", "expected two counts, such as `120:0`"))?;
        let encoding = self.encoding.unwrap_or_default();
        Ok((Splitter::new(at, matches!(encoding, Encoding::Text)), encoding))
    }
}

impl Piece {
    fn into_event(self, encoding: Encoding) -> Event {
        let event = match self.part {
            Part::Data(Channel::Stdout, data) => {
                event("stdout", json!({"data": encoding.encode(data)}))
            }
            Part::Data(Channel::Stderr, data) => {
                event("stderr", json!({"data": encoding.encode(data)}))
            }
            Part::Missed(stream, bytes) => {
                event("missed", json!({"stream": stream, "bytes": bytes}))
            }
            Part::Exit(exit) => event("exit", ProcessExit::from(exit)),
        };
        event.id(format_offsets(self.next))
    }
}
