//! Work that is too long for the agent's one thread.

use std::io;

use tokio::sync::oneshot;

/// Starts `work` at once, on a thread of its own. Tokio's pool would panic, and so end the sandbox, when
/// the workload has used up the limit on processes.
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
