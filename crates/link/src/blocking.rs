//! Payloads that blocking code writes.

use std::io::{self, BufWriter, ErrorKind, Write};

use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::{sync::mpsc, task::spawn_blocking};

use crate::{Payload, wire};

/// The writing end of a payload. Writes block while the reader is behind, and fail once it has gone.
pub struct PayloadWriter(mpsc::Sender<Bytes>);

/// Streams what `write` writes on Tokio's blocking pool. If it fails, the payload ends in its error.
pub fn payload(write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static) -> Payload {
    written_by(|output| {
        let work = spawn_blocking(move || output.fill(write));
        async { work.await? }
    })
}

/// `start` must begin to write at once, on another thread. If that work fails, the payload ends in its error.
pub fn written_by<F>(start: impl FnOnce(PayloadWriter) -> F) -> Payload
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let (sender, mut chunks) = mpsc::channel(2);
    let written = stream::once(start(PayloadWriter(sender)));
    let failure = written.filter_map(async |written| written.err().map(Err));
    stream::poll_fn(move |cx| chunks.poll_recv(cx)).map(Ok).chain(failure).boxed()
}

impl PayloadWriter {
    /// Runs `write` with a buffer in between.
    pub fn fill<T>(self, write: impl FnOnce(&mut dyn Write) -> io::Result<T>) -> io::Result<T> {
        let mut output = BufWriter::with_capacity(wire::FRAME_SIZE as usize, self);
        let value = write(&mut output)?;
        output.flush().map(|()| value)
    }
}

impl Write for PayloadWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Bytes::copy_from_slice(bytes)).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
