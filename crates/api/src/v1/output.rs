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
    auth::{SandboxPath, Target},
    error::{ApiError, Problem, Result},
    extract::{Json, Path, Query, header_text},
    limits::Pass,
    reply::Text,
};

/// More than an honest agent keeps.
const REPLY_LIMIT: usize = 16 << 20;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Place {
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
    /// Bytes past the offset that had been dropped to make room.
    missed_bytes: u64,
    /// The offset at which to go on.
    next_offset: String,
    /// Set if the process has ended and this is the last of its output.
    exit: Option<ProcessExit>,
}

/// Read a process's output
///
/// Gives what it has written so far, without waiting. The last 4 MiB of each stream are kept.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/processes/{process}/output", tag = "Processes", operation_id = "read_output",
    params(SandboxPath, ProcessPath, Place),
    responses((status = OK, description = "The output", body = Output), Problem),
)]
pub(super) async fn read(
    Target(sandbox): Target,
    Path(process): Path<ProcessPath>,
    Query(place): Query<Place>,
    pass: Pass,
) -> Result<Json<Output>> {
    let (mut splitter, encoding) = place.splitter()?;
    let call = ReadOutput { process: process.into(), from: Some(splitter.at), follow: false };
    let (process, mut events) = sandbox.read_output(call).await?;
    let unread =
        Channel::BOTH.map(|channel| process.written[channel].saturating_sub(splitter.at[channel]));
    pass.hold_for_reply(unread[0].saturating_add(unread[1]).min(REPLY_LIMIT as u64) as usize).await;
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
    Ok(Json(Output { stdout, stderr, missed_bytes, next_offset: spell(splitter.at), exit }))
}

/// Follow a process's output
///
/// Server-sent events, until it ends: `stdout` and `stderr` with `{data}`, `missed` with
/// `{stream, bytes}` where output had been dropped, and last `exit` or `error`. Each event's id is the
/// offset at which to go on. While a reader is connected nothing is dropped: the process waits for it.
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/processes/{process}/events", tag = "Processes", operation_id = "follow_output",
    params(SandboxPath, ProcessPath, Place, ("Last-Event-ID" = Option<String>, Header, description = "Takes the place of `offset`")),
    responses((status = OK, description = "The events", body = ServerEvent, content_type = "text/event-stream"), Problem),
)]
pub(super) async fn follow(
    Target(sandbox): Target,
    Path(process): Path<ProcessPath>,
    Query(place): Query<Place>,
    headers: HeaderMap,
) -> Result<Response> {
    let offset = header_text(&headers, "last-event-id").or(place.offset);
    let (mut splitter, encoding) = Place { offset, ..place }.splitter()?;
    let call = ReadOutput { process: process.into(), from: Some(splitter.at), follow: true };
    let (_, output) = sandbox.read_output(call).await?;
    let pieces = output.map_ok(move |event| stream::iter(splitter.split(event)).map(Ok));
    Ok(events::respond(pieces.try_flatten().map_ok(move |piece| piece.into_event(encoding))))
}

fn spell(offsets: Offsets) -> String {
    format!("{}:{}", offsets.stdout, offsets.stderr)
}

impl Place {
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
        event.id(spell(self.next))
    }
}
