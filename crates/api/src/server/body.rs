//! A request body that fails if the client stalls or exceeds `max_upload`.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use sandgate_model::ByteSize;
use tokio::time::{Sleep, sleep};

use crate::limits::Limits;

pub(super) struct LimitedBody {
    body: Incoming,
    received: u64,
    max: ByteSize,
    stall_timeout: Duration,
    /// Runs only while waiting for the client, so that a slow sandbox does not trigger it.
    stall_timer: Option<Pin<Box<Sleep>>>,
}

impl LimitedBody {
    pub(super) fn new(body: Incoming, limits: &Limits) -> Self {
        let (max, stall_timeout) = (limits.max_upload, limits.stall_timeout_s.0);
        Self { body, received: 0, max, stall_timeout, stall_timer: None }
    }
}

impl Body for LimitedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let fail = |cause: String| Poll::Ready(Some(Err(io::Error::other(cause))));
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
            let stall_timeout = self.stall_timeout;
            ready!(
                self.stall_timer
                    .get_or_insert_with(|| Box::pin(sleep(stall_timeout)))
                    .as_mut()
                    .poll(cx)
            );
            let seconds = stall_timeout.as_secs_f64();
            return fail(format!("nothing came for {seconds} s (stall_timeout_s)"));
        };
        self.stall_timer = None;
        if let Some(Ok(frame)) = &frame {
            self.received += frame.data_ref().map_or(0, Bytes::len) as u64;
        }
        if self.received > self.max.0 {
            return fail(format!("it is larger than {} (max_upload)", self.max));
        }
        Poll::Ready(frame.map(|frame| frame.map_err(io::Error::other)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
