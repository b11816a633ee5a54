//! Frees the files that writes have replaced.
//!
//! That waits for the disk, if the old content is still on its way there. So they are held open through
//! the rename, and closed in batches on another thread.

use std::{os::fd::OwnedFd, path::Path, time::Duration};

use rustix::fs::{Mode, OFlags};
use tokio::sync::mpsc;

const MOST_HELD: usize = 256;
const BATCH_TIME: Duration = Duration::from_millis(20);

pub(crate) struct Replaced(mpsc::Sender<OwnedFd>);

impl Replaced {
    pub(crate) fn new() -> Self {
        let (sender, mut held) = mpsc::channel(MOST_HELD);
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

    /// Where it cannot, the rename frees the file itself.
    pub(super) fn hold(&self, path: &Path) {
        if let Ok(file) = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            self.0.try_send(file).ok();
        }
    }
}
