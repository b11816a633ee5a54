//! Limits on the documents that are read into memory: tokens, manifests and image configurations.

use std::time::Duration;

pub(crate) const MAX_DOCUMENT_BYTES: usize = 8 << 20;
pub(super) const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(30);
