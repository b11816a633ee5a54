//! Talking to one repository of a registry, with one caller's credentials.

use std::{
    io::{self, Read},
    time::Duration,
};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use oci_client::{
    Client, Reference, RegistryOperation,
    errors::DigestError,
    manifest::{OciDescriptor, OciImageManifest},
    secrets::RegistryAuth,
};
use sandgate_model::Credentials;
use tokio::io::AsyncReadExt;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::{
    ImagesConfig,
    error::{ImageError, Result},
    record::{Digest, MAX_JSON_BYTES},
};

/// For a token, a manifest, or the head of a blob. The client holds such answers in memory, whole.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Repository {
    client: Client,
    name: Reference,
    auth: RegistryAuth,
}

impl Repository {
    pub(super) async fn sign_in(
        name: &Reference,
        credentials: Option<&Credentials>,
        operation: RegistryOperation,
        config: &ImagesConfig,
    ) -> Result<Self> {
        let (client, auth) =
            in_time(crate::registry::sign_in(name, credentials, operation, &config.plain_http))
                .await?;
        Ok(Self { client, name: name.clone(), auth })
    }

    /// From an index, the one for this machine.
    pub(super) async fn manifest(&self) -> Result<OciImageManifest> {
        Ok(in_time(self.client.pull_image_manifest(&self.name, &self.auth)).await?.0)
    }

    pub(super) async fn config(&self, blob: &OciDescriptor) -> Result<Vec<u8>> {
        let mut config = Vec::new();
        let stream = StreamReader::new(self.download(blob, |_| {}).await?);
        stream.take(MAX_JSON_BYTES).read_to_end(&mut config).await?;
        if config.len() as u64 == MAX_JSON_BYTES {
            return Err(ImageError::invalid("its configuration is larger than 8 MiB"));
        }
        Ok(config)
    }

    /// A reader for a thread that may block. It tells `arrived` of each piece's length.
    pub(super) async fn layer<F: Fn(usize) + Send + Unpin + 'static>(
        &self,
        blob: &OciDescriptor,
        arrived: F,
    ) -> Result<impl Read + Send + use<F>> {
        let stream = StreamReader::new(self.download(blob, arrived).await?);
        // One byte more, to reach the end of the stream, where the digest is checked.
        Ok(SyncIoBridge::new(stream.take(blob.size.unsigned_abs() + 1)))
    }

    async fn download<F: Fn(usize) + Send + Unpin + 'static>(
        &self,
        blob: &OciDescriptor,
        arrived: F,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + Unpin + use<F>> {
        // By digest alone: the descriptor's `urls` could send the gateway anywhere.
        let digest = Digest::try_from(blob.digest.clone())?.to_string();
        let stream = in_time(self.client.pull_blob_stream(&self.name, digest.as_str())).await?;
        Ok(stream.inspect_ok(move |piece| arrived(piece.len())).map_err(move |error| {
            io::Error::other(match error.downcast::<DigestError>() {
                Ok(_) => ImageError::Corrupt(digest.clone()),
                Err(error) => ImageError::BrokeOff(error.to_string()),
            })
        }))
    }

    pub(super) async fn push_blob(
        &self,
        blob: &OciDescriptor,
        content: impl tokio::io::AsyncRead + Send + 'static,
    ) -> Result<()> {
        if !self.client.blob_exists(&self.name, &blob.digest).await? {
            let pieces = ReaderStream::with_capacity(content, 1 << 18).map(|piece| Ok(piece?));
            let size = Some(blob.size.unsigned_abs());
            self.client.push_blob_stream(&self.name, pieces, &blob.digest, size).await?;
        }
        Ok(())
    }

    pub(super) async fn push_manifest(&self, manifest: OciImageManifest) -> Result<()> {
        self.client.push_manifest(&self.name, &manifest.into()).await?;
        Ok(())
    }
}

async fn in_time<T>(request: impl Future<Output = oci_client::errors::Result<T>>) -> Result<T> {
    let late = |_| ImageError::Unreachable(format!("no whole answer within {ANSWER_TIMEOUT:?}"));
    Ok(tokio::time::timeout(ANSWER_TIMEOUT, request).await.map_err(late)??)
}
