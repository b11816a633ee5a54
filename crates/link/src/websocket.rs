//! Carries a link over a WebSocket, for sandboxes that can be reached only by HTTP.

use std::io;

use bytes::Bytes;
use futures::{Sink, SinkExt, Stream, StreamExt, TryStreamExt, future::ready};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, protocol::WebSocketConfig},
};
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};

/// The header that holds the sandbox's secret. The agent accepts no link without it.
pub const SECRET_HEADER: &str = "x-sandgate-secret";
/// The file in the agent's state folder that holds that secret.
pub const SECRET_FILE: &str = "secret";

pub fn config() -> WebSocketConfig {
    let limit = Some(4 * crate::wire::FRAME_SIZE as usize);
    WebSocketConfig::default()
        .read_buffer_size(32 << 10)
        .max_message_size(limit)
        .max_frame_size(limit)
}

/// Turns the socket's binary messages into one byte stream. `companion` is kept alive until the
/// stream is dropped.
pub fn bytes<S, C>(
    socket: WebSocketStream<S>,
    companion: C,
) -> impl AsyncRead + AsyncWrite + Send + Unpin
where
    S: AsyncRead + AsyncWrite + Send + Unpin,
    C: Send + Unpin,
{
    let (outgoing, incoming) = messages(socket);
    let incoming = incoming.inspect(move |_| {
        let _ = &companion;
    });
    join(incoming, outgoing)
}

/// Splits the socket into a sink and a stream of binary messages.
pub fn messages<S: AsyncRead + AsyncWrite + Send + Unpin>(
    socket: WebSocketStream<S>,
) -> (
    impl Sink<Bytes, Error = io::Error> + Send + Unpin,
    impl Stream<Item = io::Result<Bytes>> + Send + Unpin,
) {
    let (sink, stream) = socket.split();
    let outgoing =
        sink.sink_map_err(io::Error::other).with(|bytes| ready(Ok(Message::Binary(bytes))));
    let incoming = stream
        .map_err(io::Error::other)
        .try_filter_map(|message| ready(Ok(message.is_binary().then(|| message.into_data()))));
    (outgoing, incoming)
}

/// Joins a stream and a sink of chunks into one byte stream.
pub fn join(
    incoming: impl Stream<Item = io::Result<Bytes>> + Send + Unpin,
    outgoing: impl Sink<Bytes, Error = io::Error> + Send + Unpin,
) -> impl AsyncRead + AsyncWrite + Send + Unpin {
    tokio::io::join(StreamReader::new(incoming), SinkWriter::new(CopyToBytes::new(outgoing)))
}
