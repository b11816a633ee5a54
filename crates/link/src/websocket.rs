//! A link inside a WebSocket, for sandboxes that only HTTP can reach.

use std::io;

use bytes::Bytes;
use futures::{SinkExt, StreamExt, TryStreamExt, future::ready};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, protocol::WebSocketConfig},
};
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};

/// Holds the sandbox's own secret, without which its agent opens no link.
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

/// The socket's binary messages as one stream of bytes. `companion` is dropped with it.
pub fn bytes<S, C>(
    socket: WebSocketStream<S>,
    companion: C,
) -> impl AsyncRead + AsyncWrite + Send + Unpin
where
    S: AsyncRead + AsyncWrite + Send + Unpin,
    C: Send + Unpin,
{
    let (sink, messages) = socket.split();
    let incoming = messages.map_err(io::Error::other).map_ok(move |message| {
        let _ = &companion;
        if message.is_binary() { message.into_data() } else { Bytes::new() }
    });
    let outgoing = sink
        .sink_map_err(io::Error::other)
        .with(|bytes| ready(io::Result::Ok(Message::Binary(bytes))));
    tokio::io::join(StreamReader::new(incoming), SinkWriter::new(CopyToBytes::new(outgoing)))
}
