//! Downloads a layer, and continues from the same byte when the connection breaks.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use reqwest::{Method, Response, StatusCode, header};

use super::{
    Repository,
    error::{RegistryError, Result},
    format::Digest,
    retry::Backoff,
};

/// After this many new bytes, earlier failures no longer count towards the limit on retries.
const PROGRESS_BYTES: u64 = 1 << 20;

pub(super) struct Download {
    repository: Arc<Repository>,
    digest: Digest,
    size: u64,
    /// How many bytes of the layer [`Self::next_chunk`] has returned.
    delivered: u64,
    transfer: Option<Transfer>,
    backoff: Backoff,
    delivered_at_backoff_reset: u64,
}

/// One response with all or part of the layer.
struct Transfer {
    response: Response,
    /// The offset in the layer of the response's next byte.
    position: u64,
    /// The response has the whole layer and a `Content-Length`, so a clean end is the layer's end.
    is_complete: bool,
}

impl Download {
    pub(super) fn new(repository: Arc<Repository>, digest: Digest, size: u64) -> Self {
        Self {
            repository,
            digest,
            size,
            delivered: 0,
            transfer: None,
            backoff: Backoff::default(),
            delivered_at_backoff_reset: 0,
        }
    }

    /// Returns `None` at the end of the layer.
    pub(super) async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        loop {
            let error = match self.read().await {
                Ok(chunk) => return Ok(chunk),
                // The registry has just sent the manifest, so its address is right.
                Err(RegistryError::Unreachable(cause)) => RegistryError::Interrupted(cause),
                Err(error) => error,
            };
            self.transfer = None;
            if self.delivered - self.delivered_at_backoff_reset >= PROGRESS_BYTES {
                self.backoff = Backoff::default();
                self.delivered_at_backoff_reset = self.delivered;
            }
            self.backoff.wait(error).await?;
        }
    }

    async fn read(&mut self) -> Result<Option<Bytes>> {
        while self.delivered < self.size {
            let Some(transfer) = &mut self.transfer else {
                self.transfer = Some(self.request_rest().await?);
                continue;
            };
            let Some(mut chunk) = transfer.response.chunk().await? else {
                if transfer.is_complete {
                    break;
                }
                return Err(RegistryError::Interrupted("the layer ended early".into()));
            };
            // A registry that ignores `Range` sends the delivered bytes again.
            let repeated = (self.delivered - transfer.position).min(chunk.len() as u64);
            transfer.position += chunk.len() as u64;
            chunk.advance(repeated as usize);
            chunk.truncate((self.size - self.delivered).try_into().unwrap_or(usize::MAX));
            if !chunk.is_empty() {
                self.delivered += chunk.len() as u64;
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    async fn request_rest(&self) -> Result<Transfer> {
        let mut get = self.repository.request(Method::GET, &["blobs", &self.digest.to_string()]);
        if self.delivered > 0 {
            get = get.header(header::RANGE, format!("bytes={}-", self.delivered));
        }
        let response = self.repository.send(get).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            let is_complete = response.content_length().is_some();
            return Ok(Transfer { response, position: 0, is_complete });
        }
        let position = range_start(&response).filter(|start| *start <= self.delivered);
        let position = position.ok_or(RegistryError::InvalidResponse)?;
        Ok(Transfer { response, position, is_complete: false })
    }
}

fn range_start(response: &Response) -> Option<u64> {
    let range = response.headers().get(header::CONTENT_RANGE)?.to_str().ok()?;
    range.strip_prefix("bytes ")?.split_once('-')?.0.trim().parse().ok()
}
