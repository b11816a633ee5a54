//! Runs blocking work from async code.

use std::io;

/// Runs file system work on a blocking thread, so that it does not delay requests.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
