//! Connections to servers inside a sandbox.

use bytes::Bytes;
use futures::StreamExt;
use sandgate_link::{Payload, calls::ConnectPort};
use tokio::io::{DuplexStream, Join};
use tokio_util::io::{ReaderStream, StreamReader};

use super::handle::{Handle, Resend, Upload};
use crate::{Error, Result};

const CHUNK: usize = 64 << 10;

/// Behaves as a TCP connection. It breaks with the link, and when it is dropped before the server has
/// finished, what was written last may be lost.
pub type Port = Join<StreamReader<Payload, Bytes>, DuplexStream>;

impl Handle {
    pub async fn connect_port(&self, port: u16) -> Result<Port> {
        match self.try_connect(port).await {
            // The link broke before a byte was sent, and has been repaired since.
            Err(Error::OutcomeUnknown(_)) => self.try_connect(port).await,
            connected => connected,
        }
    }

    /// Sends `request` to a port at most once, and gives the reply. It is recorded under `operation`.
    pub async fn ask_port(
        &self,
        operation: &'static str,
        port: u16,
        request: Bytes,
    ) -> Result<Payload> {
        Ok(self
            .exchange(operation, ConnectPort { port }, Resend::Never, Upload::Whole(request))
            .await?
            .1)
    }

    async fn try_connect(&self, port: u16) -> Result<Port> {
        let (writer, written) = tokio::io::duplex(CHUNK);
        let upload = Upload::Stream(ReaderStream::with_capacity(written, CHUNK).boxed());
        let opened = self.exchange("port", ConnectPort { port }, Resend::Never, upload).await;
        Ok(tokio::io::join(StreamReader::new(opened?.1), writer))
    }
}
