//! The gateway's HTTP/2 connection to an agent.
//!
//! It uses `h2` directly, because hyper's client passes each call through three more tasks and
//! sends the headers and the body separately. Here a small call is one write, and wakes the agent
//! once.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, Stream, stream};
use h2::{Ping, PingPong, Reason, RecvStream, SendStream, client::SendRequest};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Frame};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::AbortHandle,
    time::sleep,
};
use tokio_util::io::InspectReader;

use crate::wire::{self, OutgoingBody};

const PING_INTERVAL: Duration = Duration::from_secs(15);
/// This is generous, because the agent shares its sandbox's CPU limit with the workload.
pub(crate) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
const HEADER_LIMIT: u32 = 16 << 10;
/// This much of a body is queued without waiting for capacity. A stream has no capacity until its
/// headers have been sent.
const INITIAL_SEND_BYTES: usize = 64 << 10;

/// The connection closes when its last clone is dropped and its last call has ended.
#[derive(Clone, Debug)]
pub(crate) struct Connection {
    sender: SendRequest<Bytes>,
    driver: AbortHandle,
}

impl Connection {
    pub(crate) async fn open(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, h2::Error> {
        let received_data = Arc::new(AtomicBool::new(false));
        let reader_flag = received_data.clone();
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(wire::STREAM_WINDOW)
            .initial_connection_window_size(wire::CONNECTION_WINDOW)
            .max_frame_size(wire::FRAME_SIZE)
            .max_header_list_size(HEADER_LIMIT)
            .max_send_buffer_size(wire::FRAME_SIZE as usize)
            .enable_push(false)
            .handshake(InspectReader::new(stream, move |_| reader_flag.store(true, Relaxed)))
            .await?;
        let pings = connection.ping_pong().expect("it is taken only here");
        let driver = tokio::spawn(async move {
            tokio::select! {
                _ = connection => {}
                _ = keep_alive(pings, &received_data) => {}
            }
        });
        Ok(Self { sender, driver: driver.abort_handle() })
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.driver.is_finished()
    }

    /// The request's body continues to be sent after the response has arrived.
    pub(crate) async fn post(
        &self,
        path: &str,
        body: OutgoingBody,
    ) -> Result<
        Response<impl Body<Data = Bytes, Error = h2::Error> + Send + Unpin + use<>>,
        h2::Error,
    > {
        let request = Request::post(["http://agent", path].concat()).body(());
        let request = request.expect("every call's path is valid");
        let (response, stream) = self.sender.clone().ready().await?.send_request(request, false)?;
        // If sending fails, the response fails too, so this result can be ignored.
        let mut sending = Box::pin(send(body, stream));
        if sending.as_mut().now_or_never().is_none() {
            tokio::spawn(sending);
        }
        Ok(response.await?.map(|body| StreamBody::new(frames(body))))
    }
}

/// Pings the agent, and returns when it stops answering. Any received byte counts as an answer,
/// since on a slow link the pong queues behind a download.
async fn keep_alive(mut pings: PingPong, received_data: &AtomicBool) -> Result<(), h2::Error> {
    loop {
        sleep(PING_INTERVAL).await;
        if received_data.swap(false, Relaxed) {
            continue;
        }
        pings.send_ping(Ping::opaque())?;
        while tokio::time::timeout(RESPONSE_TIMEOUT, poll_fn(|cx| pings.poll_pong(cx)))
            .await
            .is_err()
        {
            if !received_data.swap(false, Relaxed) {
                return Ok(());
            }
        }
        received_data.store(false, Relaxed);
    }
}

async fn send(mut body: OutgoingBody, mut stream: SendStream<Bytes>) -> Result<(), h2::Error> {
    let mut sent = 0;
    while !body.is_end_stream() {
        let frame = tokio::select! {
            biased;
            reason = poll_fn(|cx| stream.poll_reset(cx)) => return Err(reason?.into()),
            Some(Ok(frame)) = body.frame() => frame,
        };
        match frame.into_data() {
            Ok(chunk) => {
                if sent >= INITIAL_SEND_BYTES {
                    wait_for_capacity(&mut stream).await?;
                }
                sent += chunk.len();
                stream.send_data(chunk, body.is_end_stream())?;
            }
            Err(frame) => stream.send_trailers(frame.into_trailers().unwrap_or_default())?,
        }
    }
    Ok(())
}

async fn wait_for_capacity(stream: &mut SendStream<Bytes>) -> Result<(), h2::Error> {
    stream.reserve_capacity(1);
    while stream.capacity() == 0 {
        poll_fn(|cx| stream.poll_capacity(cx)).await.ok_or(Reason::CANCEL)??;
    }
    Ok(())
}

/// Reading a chunk releases flow-control capacity for the next chunk.
fn frames(mut body: RecvStream) -> impl Stream<Item = Result<Frame<Bytes>, h2::Error>> {
    stream::poll_fn(move |cx| {
        let frame = match ready!(body.poll_data(cx)?) {
            Some(chunk) => {
                body.flow_control().release_capacity(chunk.len())?;
                Some(Frame::data(chunk))
            }
            None => ready!(body.poll_trailers(cx)?).map(Frame::trailers),
        };
        Poll::Ready(frame.map(Ok))
    })
}

#[cfg(test)]
mod tests {
    use tokio::{io::duplex, time::Instant};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_idle_connection_lasts_until_its_peer_falls_silent() {
        let (near, far) = duplex(1 << 16);
        let connection = Connection::open(near).await.unwrap();
        let mut peer = h2::server::handshake(far).await.unwrap();
        assert!(tokio::time::timeout(100 * RESPONSE_TIMEOUT, peer.accept()).await.is_err());
        assert!(!connection.is_closed());

        let fell_silent = Instant::now();
        assert!(connection.post("/unanswered", wire::encode(&(), None)).await.is_err());
        assert!(
            (RESPONSE_TIMEOUT..=RESPONSE_TIMEOUT + 2 * PING_INTERVAL)
                .contains(&fell_silent.elapsed())
        );
        assert!(connection.is_closed());
    }
}
