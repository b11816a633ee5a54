//! A request's body, which fails if it stalls or does not end.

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

pub(super) struct Watched {
    body: Incoming,
    received: u64,
    most: ByteSize,
    patience: Duration,
    /// Runs only while the client is waited for, so a slow sandbox is not held against it.
    silence: Option<Pin<Box<Sleep>>>,
}

impl Watched {
    pub(super) fn new(body: Incoming, limits: &Limits) -> Self {
        let (most, patience) = (limits.max_upload, limits.stall_timeout_s.0);
        Self { body, received: 0, most, patience, silence: None }
    }
}

impl Body for Watched {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let fail = |cause: String| Poll::Ready(Some(Err(io::Error::other(cause))));
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
            let patience = self.patience;
            ready!(self.silence.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(cx));
            let seconds = patience.as_secs_f64();
            return fail(format!("nothing came for {seconds} s (stall_timeout_s)"));
        };
        self.silence = None;
        if let Some(Ok(frame)) = &frame {
            self.received += frame.data_ref().map_or(0, Bytes::len) as u64;
        }
        if self.received > self.most.0 {
            return fail(format!("it is larger than {} (max_upload)", self.most));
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
