//! The encoding of a call and its reply, each of which is the body of an HTTP/2 request or
//! response.
//!
//! A body consists of the message's length (4 bytes, big-endian), a byte that says whether a
//! payload follows, the message in MessagePack with named fields, and then the payload. A complete
//! payload ends in a trailer that says so, because HTTP libraries report some resets as the normal
//! end of a body.

use std::{
    convert::Infallible,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use futures::{StreamExt, future::BoxFuture, stream, stream::BoxStream};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame};
use serde::{Serialize, de::DeserializeOwned};

/// The raw bytes that follow a message. The stream ends without an error only if the sender's
/// stream did.
pub type Payload = BoxStream<'static, io::Result<Bytes>>;

/// Increase this for a change that an older peer would misread. New calls and optional fields do
/// not need it.
pub const VERSION: u32 = 1;

/// The status of a response whose message is a [`crate::Refusal`].
pub const REFUSED: StatusCode = StatusCode::UNPROCESSABLE_ENTITY;

/// The most bytes that one transfer holds in memory while its reader is slow.
pub const STREAM_WINDOW: u32 = 2 << 20;
/// This is much larger than a stream's window, so that stalled transfers do not block other calls.
pub const CONNECTION_WINDOW: u32 = 1 << 30;
pub const FRAME_SIZE: u32 = 256 << 10;

const PREFIX_LENGTH: usize = 5;
const NESTING_LIMIT: usize = 32;
const WHOLE: &str = "whole";
const BROKEN: &str = "broken";

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("{0}")]
    Interrupted(String),
    #[error("a message of {length} bytes is past the limit of {limit}")]
    TooLong { length: usize, limit: usize },
    #[error("a malformed message: {0}")]
    Malformed(#[from] rmp_serde::decode::Error),
}

/// A body that is being sent.
pub struct OutgoingBody {
    message: Option<Bytes>,
    payload: Option<Payload>,
}

pub fn encode(message: &impl Serialize, payload: Option<Payload>) -> OutgoingBody {
    let mut bytes = Vec::with_capacity(256);
    bytes.extend([0, 0, 0, 0, payload.is_some().into()]);
    rmp_serde::encode::write_named(&mut bytes, message).expect("messages are plain data");
    let length = u32::try_from(bytes.len() - PREFIX_LENGTH).unwrap_or(u32::MAX);
    bytes[..4].copy_from_slice(&length.to_be_bytes());
    OutgoingBody { message: Some(bytes.into()), payload }
}

impl OutgoingBody {
    /// Calls `guard` with the message's length, and keeps the result alive until the whole message
    /// has been sent.
    pub fn guarded<G: Send + 'static>(mut self, guard: impl FnOnce(usize) -> G) -> Self {
        struct Guarded<G>(Bytes, G);
        impl<G> AsRef<[u8]> for Guarded<G> {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        self.message = self.message.map(|message| {
            let guard = guard(message.len());
            Bytes::from_owner(Guarded(message, guard))
        });
        self
    }
}

impl Body for OutgoingBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if let Some(message) = self.message.take() {
            return Poll::Ready(Some(Ok(Frame::data(message))));
        }
        let Some(payload) = &mut self.payload else { return Poll::Ready(None) };
        let mut trailers = HeaderMap::new();
        loop {
            match ready!(payload.poll_next_unpin(cx)) {
                Some(Ok(chunk)) if chunk.is_empty() => continue,
                Some(Ok(chunk)) => return Poll::Ready(Some(Ok(Frame::data(chunk)))),
                Some(Err(error)) => trailers.insert(BROKEN, as_header(&error)),
                None => trailers.insert(WHOLE, HeaderValue::from_static("1")),
            };
            self.payload = None;
            return Poll::Ready(Some(Ok(Frame::trailers(trailers))));
        }
    }

    fn is_end_stream(&self) -> bool {
        self.message.is_none() && self.payload.is_none()
    }
}

fn as_header(error: &io::Error) -> HeaderValue {
    let reason: String = error.to_string().chars().filter(|c| !c.is_control()).take(500).collect();
    HeaderValue::from_str(reason.trim()).expect("control characters are gone")
}

/// Reads a message of at most `limit` bytes, and leaves the rest of the body as its payload.
pub async fn decode<T, B>(body: B, limit: usize) -> Result<(T, Payload), WireError>
where
    T: DeserializeOwned,
    B: Body<Data = Bytes, Error: std::error::Error> + Send + Unpin + 'static,
{
    decode_within(body, limit, None).await
}

/// A limit on the memory that messages take while they are read and used.
pub trait MessageMemory: Send + Sync {
    /// Waits until a message of this length may be read.
    fn reserve(&self, bytes: usize) -> BoxFuture<'_, ()>;
}

pub(crate) async fn decode_within<T, B>(
    mut body: B,
    limit: usize,
    memory: Option<&dyn MessageMemory>,
) -> Result<(T, Payload), WireError>
where
    T: DeserializeOwned,
    B: Body<Data = Bytes, Error: std::error::Error> + Send + Unpin + 'static,
{
    let mut unread = Bytes::new();
    let mut prefix = take(&mut body, &mut unread, PREFIX_LENGTH).await?;
    let (length, has_payload) = (prefix.get_u32() as usize, prefix.get_u8() != 0);
    if length > limit {
        return Err(WireError::TooLong { length, limit });
    }
    if let Some(memory) = memory {
        memory.reserve(length).await;
    }
    let bytes = take(&mut body, &mut unread, length).await?;
    let message = parse(&bytes)?;

    if !has_payload {
        return Ok((message, stream::empty().boxed()));
    }
    let first = stream::iter((!unread.is_empty()).then_some(Ok(unread)));
    let rest = stream::try_unfold(body, async |mut body| {
        let chunk = next_chunk(&mut body).await.map_err(io::Error::other)?;
        Ok(chunk.map(|chunk| (chunk, body)))
    });
    Ok((message, first.chain(rest).fuse().boxed()))
}

pub(crate) fn parse<T: DeserializeOwned>(message: &[u8]) -> Result<T, WireError> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(message);
    reader.set_max_depth(NESTING_LIMIT);
    Ok(T::deserialize(&mut reader)?)
}

async fn take<B>(body: &mut B, unread: &mut Bytes, length: usize) -> Result<Bytes, WireError>
where
    B: Body<Data = Bytes, Error: std::error::Error> + Unpin,
{
    if unread.len() >= length {
        return Ok(unread.split_to(length));
    }
    let mut taken = BytesMut::new();
    loop {
        taken.extend_from_slice(&unread.split_to(unread.len().min(length - taken.len())));
        if taken.len() == length {
            return Ok(taken.freeze());
        }
        *unread = next_chunk(body).await?.ok_or_else(ended_early)?;
    }
}

/// Returns `None` only at the trailer of a complete payload.
async fn next_chunk<B>(body: &mut B) -> Result<Option<Bytes>, WireError>
where
    B: Body<Data = Bytes, Error: std::error::Error> + Unpin,
{
    let frame = body.frame().await.ok_or_else(ended_early)?;
    let frame = frame.map_err(|error| WireError::Interrupted(with_causes(&error)))?;
    let trailers = match frame.into_data() {
        Ok(chunk) => return Ok(Some(chunk)),
        Err(frame) => frame.into_trailers().unwrap_or_default(),
    };
    match trailers.get(BROKEN) {
        Some(reason) => {
            Err(WireError::Interrupted(String::from_utf8_lossy(reason.as_ref()).into()))
        }
        None if trailers.contains_key(WHOLE) => Ok(None),
        None => Err(ended_early()),
    }
}

fn ended_early() -> WireError {
    WireError::Interrupted("the transfer broke off before its end".into())
}

pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    match error.source() {
        Some(cause) => format!("{error}: {}", with_causes(cause)),
        None => error.to_string(),
    }
}

#[cfg(test)]
mod tests;
