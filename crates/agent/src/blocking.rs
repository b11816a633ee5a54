//! Runs work that would block the agent's single thread for too long.

use std::io;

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
