//! Runs work that would block the agent's single thread for too long.

use std::io::{self, Write};

use sandgate_link::{Payload, blocking::written_by};
use tokio::sync::oneshot;

/// Starts `work` immediately on a new thread. Tokio's blocking pool is not used, because it panics
/// when the workload has reached the process limit, and that would end the sandbox.
pub(crate) fn run<T, F>(work: F) -> impl Future<Output = io::Result<T>> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> io::Result<T> + Send + 'static,
{
    let (sender, result) = oneshot::channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(work())));
    async move {
        thread?;
        result.await.map_err(io::Error::other)?
    }
}

/// Streams what `write` writes on a new thread. If it fails, the payload ends in its error.
pub(crate) fn payload(
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> Payload {
    written_by(move |output| run(move || output.fill(write)))
}
