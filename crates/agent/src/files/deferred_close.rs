//! Frees replaced files in the background.
//!
//! Freeing a file blocks if its content is still being written to disk. So a file is held open
//! while a rename replaces it, and such files are closed in batches on another thread.

use std::{os::fd::OwnedFd, path::Path, time::Duration};

use rustix::fs::{Mode, OFlags};
use tokio::sync::mpsc;

const MAX_PENDING: usize = 256;
const BATCH_TIME: Duration = Duration::from_millis(20);

pub(crate) struct DeferredClose(mpsc::Sender<OwnedFd>);

impl DeferredClose {
    pub(crate) fn new() -> Self {
        let (sender, mut held) = mpsc::channel(MAX_PENDING);
        tokio::spawn(async move {
            while let Some(first) = held.recv().await {
                tokio::time::sleep(BATCH_TIME).await;
                let batch = (first, Vec::from_iter(std::iter::from_fn(|| held.try_recv().ok())));
                let close = move || {
                    drop(batch);
                    Ok(())
                };
                crate::blocking::run(close).await.ok();
            }
        });
        Self(sender)
    }

    /// Holds the file open until the next batch. If that fails, the rename frees the file as usual.
    pub(super) fn hold(&self, path: &Path) {
        if let Ok(file) = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            self.0.try_send(file).ok();
        }
    }
}
