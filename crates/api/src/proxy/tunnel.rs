//! Raw TCP in the frames of a WebSocket.

use std::{pin::pin, time::Duration};

use axum::{
    extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code},
    response::Response,
};
use futures::{
    SinkExt, StreamExt,
    future::{Either, select},
};
use sandgate_control::Port;
use tokio::{io::AsyncWriteExt, time::timeout};
use tokio_util::io::ReaderStream;

const CHUNK: usize = 64 << 10;
const MESSAGE_LIMIT: usize = 16 << 20;
/// How long one side may take to read the remaining bytes after the other has closed.
const LINGER: Duration = Duration::from_secs(10);

/// Accepts the WebSocket and joins it to the port, until either closes.
pub(crate) fn tunnel(upgrade: WebSocketUpgrade, port: Port) -> Response {
    upgrade.max_message_size(MESSAGE_LIMIT).on_upgrade(|socket| relay(socket, port))
}

async fn relay(socket: WebSocket, port: Port) {
    let ((mut to_caller, mut from_caller), (from_server, mut to_server)) =
        (socket.split(), port.into_inner());
    let inward = pin!(async move {
        while let Some(Ok(message)) = from_caller.next().await {
            if matches!(message, Message::Binary(_) | Message::Text(_))
                && to_server.write_all(&message.into_data()).await.is_err()
            {
                break;
            }
        }
    });
    let outward = pin!(async move {
        let mut chunks = ReaderStream::with_capacity(from_server, CHUNK);
        let (code, reason) = loop {
            match chunks.next().await {
                // Keep reading after the caller has left, because dropping the port would lose data
                // still on its way to the server.
                Some(Ok(chunk)) => drop(to_caller.send(Message::Binary(chunk)).await),
                Some(Err(_)) => break (close_code::ERROR, "the connection to the port broke"),
                None => break (close_code::NORMAL, ""),
            }
        };
        let _ =
            to_caller.send(Message::Close(Some(CloseFrame { code, reason: reason.into() }))).await;
    });
    let _ = match select(inward, outward).await {
        Either::Left(((), outward)) => timeout(LINGER, outward).await,
        Either::Right(((), inward)) => timeout(LINGER, inward).await,
    };
}
