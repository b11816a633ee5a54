//! The output of a background process.

use axum::{
    http::HeaderMap,
    response::{Response, sse::Event},
};
use futures::{StreamExt, TryStreamExt, stream};
use sandgate_link::calls::{Channel, Offsets, OutputEvent, ReadOutput};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::{IntoParams, ToSchema};

use super::{
    events::{self, event},
    exec::Encoding,
    processes::{ProcessExit, ProcessPath},
};
use crate::{
    auth::{SandboxPath, Target},
    error::{ApiError, Problem, Result},
    extract::{Json, Path, Query, header_text},
    text::unfinished_length,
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
    stdout: String,
    stderr: String,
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
) -> Result<Json<Output>> {
    let mut splitter = Splitter::new(place)?;
    let call = ReadOutput { process: process.into(), from: Some(splitter.at), follow: false };
    let (_, mut events) = sandbox.read_output(call).await?;
    let (mut streams, mut missed_bytes, mut exit) = ([Vec::new(), Vec::new()], 0u64, None);
    while streams.iter().all(|stream| stream.len() < REPLY_LIMIT)
        && let Some(event) = events.try_next().await?
    {
        for piece in splitter.split(event) {
            match piece.part {
                Part::Data(channel, data) => streams[channel as usize].extend(data),
                Part::Missed(_, bytes) => missed_bytes = missed_bytes.saturating_add(bytes),
                Part::Exit(ended) => exit = Some(ended),
            }
        }
    }
    let [stdout, stderr] = streams.map(|stream| splitter.encoding.encode(&stream));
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
    responses((status = OK, description = "The events", body = String, content_type = "text/event-stream"), Problem),
)]
pub(super) async fn follow(
    Target(sandbox): Target,
    Path(process): Path<ProcessPath>,
    Query(place): Query<Place>,
    headers: HeaderMap,
) -> Result<Response> {
    let offset = header_text(&headers, "last-event-id").or(place.offset);
    let mut splitter = Splitter::new(Place { offset, ..place })?;
    let call = ReadOutput { process: process.into(), from: Some(splitter.at), follow: true };
    let (_, output) = sandbox.read_output(call).await?;
    let encoding = splitter.encoding;
    let pieces = output.map_ok(move |event| stream::iter(splitter.split(event)).map(Ok));
    Ok(events::respond(pieces.try_flatten().map_ok(move |piece| piece.into_event(encoding))))
}

fn spell(offsets: Offsets) -> String {
    format!("{}:{}", offsets.stdout, offsets.stderr)
}

/// Cuts output between characters, so that each piece is whole text and no offset lies inside a character.
struct Splitter {
    encoding: Encoding,
    /// Up to where pieces have been made.
    at: Offsets,
    /// For each channel, the start of a character.
    held: [Vec<u8>; 2],
}

struct Piece {
    part: Part,
    next: Offsets,
}

enum Part {
    Data(Channel, Vec<u8>),
    Missed(Channel, u64),
    Exit(ProcessExit),
}

impl Splitter {
    fn new(place: Place) -> Result<Self> {
        let parse = |text: &str| {
            let (stdout, stderr) = text.split_once(':').unwrap_or((text, "0"));
            Some(Offsets { stdout: stdout.parse().ok()?, stderr: stderr.parse().ok()? })
        };
        let at = parse(place.offset.as_deref().unwrap_or("0"))
            .ok_or_else(|| ApiError::invalid("offset", "expected two counts, such as `120:0`"))?;
        Ok(Self { encoding: place.encoding.unwrap_or_default(), at, held: Default::default() })
    }

    fn split(&mut self, event: OutputEvent) -> Vec<Piece> {
        let mut pieces = Vec::new();
        match event {
            OutputEvent::Data { channel, offset, data } => {
                let held = &mut self.held[channel as usize];
                let ahead = offset.saturating_sub(self.at[channel]);
                if ahead > held.len() as u64 {
                    held.clear();
                    self.at[channel] = offset;
                    pieces.push(Piece { part: Part::Missed(channel, ahead), next: self.at });
                }
                held.extend_from_slice(&data);
                let unfinished = unfinished_length(held);
                pieces.extend(self.release(channel, unfinished));
            }
            OutputEvent::Exit(exit) => {
                pieces.extend(
                    Channel::BOTH.into_iter().filter_map(|channel| self.release(channel, 0)),
                );
                pieces.push(Piece { part: Part::Exit(exit.into()), next: self.at });
            }
        }
        pieces
    }

    fn release(&mut self, channel: Channel, unfinished: usize) -> Option<Piece> {
        let held = &mut self.held[channel as usize];
        let length =
            held.len() - if matches!(self.encoding, Encoding::Text) { unfinished } else { 0 };
        let data = held.drain(..length).collect();
        self.at[channel] = self.at[channel].saturating_add(length as u64);
        (length > 0).then_some(Piece { part: Part::Data(channel, data), next: self.at })
    }
}

impl Piece {
    fn into_event(self, encoding: Encoding) -> Event {
        let event = match self.part {
            Part::Data(Channel::Stdout, data) => {
                event("stdout", json!({"data": encoding.encode(&data)}))
            }
            Part::Data(Channel::Stderr, data) => {
                event("stderr", json!({"data": encoding.encode(&data)}))
            }
            Part::Missed(stream, bytes) => {
                event("missed", json!({"stream": stream, "bytes": bytes}))
            }
            Part::Exit(exit) => event("exit", exit),
        };
        event.id(spell(self.next))
    }
}
