//! Pushes and deletes images. No layer is ever held in memory or written to a file.

use std::{
    io::{self, ErrorKind, Write},
    sync::Arc,
};

use flate2::{Compression, write::GzEncoder};
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::{Body, Method, Response, StatusCode, Url, header};
use sandgate_link::blocking::written_by;
use sandgate_model::{Image, ImageConfig, StorageRegistry, architecture};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::{sync::oneshot, task::spawn_blocking};

use super::{
    Access, ConfigFile, Descriptor, Digest, DigestWriter, Registries, RegistryError, RemoteImage,
    Repository, Result, error::Code, media_type, session::require_success, with_retries,
};
use crate::BackendError;

const COPIES_AT_ONCE: usize = 3;
const DOCKER_GZIP_LAYER: &str = "application/vnd.docker.image.rootfs.diff.tar.gzip";

/// A layer that a repository has.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Layer {
    pub uncompressed: Digest,
    pub blob: Descriptor,
}

/// Deletes an image's manifest from the `[storage]` registry, which frees the layers at its next garbage
/// collection. Returns false if the registry allows no deletion.
pub async fn delete_stored_image(image: &Image) -> Result<bool, BackendError> {
    let delete = async {
        let repository = Repository::open(image, Access::Push, &Registries::default()).await?;
        let manifest = Digest::of(repository.fetch_document("manifests", repository.tag()).await?);
        // Some registries refuse to delete a manifest that has a tag, and others to delete a tag.
        let delete =
            |name| repository.send(repository.request(Method::DELETE, &["manifests", name]));
        let digest = manifest.to_string();
        if delete(&digest).await.is_err() {
            delete(repository.tag()).await.ok();
            delete(&digest).await?;
        }
        Ok(())
    };
    match delete.await {
        Ok(()) | Err(RegistryError::NotFound) => Ok(true),
        Err(RegistryError::Refused(Code::Unsupported) | RegistryError::Status(405)) => Ok(false),
        Err(error) => Err(error.cannot("delete the stored image")),
    }
}

/// Checks that the registry answers, and accepts the login.
pub async fn check_storage(storage: Arc<StorageRegistry>) -> Result<(), BackendError> {
    let image = Image::stored(storage.reference("check", "none"), storage);
    let ask = async {
        let repository = Repository::open(&image, Access::Push, &Registries::default()).await?;
        repository.has_blob(&Descriptor::new(media_type::CONFIG, Digest::of(""), 0)).await
    };
    ask.await.map(drop).map_err(BackendError::permanent)
}

impl RemoteImage {
    pub(crate) fn layers(&self) -> Result<Vec<Layer>> {
        let file = serde_json::from_slice::<ConfigFile>(&self.config).ok();
        let digests = file.map(|it| it.rootfs.diff_ids).filter(|it| it.len() == self.layers.len());
        let pairs =
            digests.ok_or(RegistryError::UnsupportedFormat)?.into_iter().zip(self.layers.clone());
        Ok(pairs.map(|(uncompressed, blob)| Layer { uncompressed, blob }).collect())
    }
}

impl Repository {
    pub(crate) async fn has_blob(&self, blob: &Descriptor) -> Result<bool> {
        let digest = blob.digest.parse::<Digest>()?.to_string();
        let probe = self.session.send(self.request(Method::HEAD, &["blobs", &digest])).await?;
        match probe.status() {
            StatusCode::NOT_FOUND => Ok(false),
            _ => require_success(probe).await.map(|_| true),
        }
    }

    /// Compresses and uploads the tar archive that `write` writes on another thread.
    pub(crate) async fn push_layer<T: Send + 'static>(
        &self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<T> + Send + 'static,
    ) -> Result<(Layer, T)> {
        let location = next_location(&self.begin_upload(&[]).await?)?;
        let (report, outcome) = oneshot::channel();
        let kind = self.layer_type;
        let compress = move |output: &mut dyn Write| {
            let mut compressed = DigestWriter::new(output);
            let pack = |encoder: &mut dyn Write| {
                let mut tar = DigestWriter::new(encoder);
                write(&mut tar).map(|value| (value, tar.finish().1))
            };
            let (value, uncompressed) = if kind == media_type::ZSTD_LAYER {
                let mut encoder = zstd::Encoder::new(&mut compressed, 1)?;
                pack(&mut encoder).and_then(|packed| encoder.finish().map(|_| packed))?
            } else {
                let mut encoder = GzEncoder::new(&mut compressed, Compression::new(3));
                pack(&mut encoder).and_then(|packed| encoder.finish().map(|_| packed))?
            };
            let size = compressed.length;
            Ok((
                Layer { uncompressed, blob: Descriptor::new(kind, compressed.finish().1, size) },
                value,
            ))
        };
        let content = written_by(|output| {
            let work = spawn_blocking(move || {
                let written = output.fill(compress);
                let status = written.as_ref().map(drop).map_err(|_| ErrorKind::Other.into());
                report.send(written).ok();
                status
            });
            async { work.await? }
        });
        let upload = self.session.request(Method::PATCH, location);
        let upload = upload.header(header::CONTENT_TYPE, "application/octet-stream");
        let sent = self.send(upload.body(Body::wrap_stream(content))).await;
        // If either side fails, so does the other. A broken pipe means that the upload failed first.
        let (layer, value) = match outcome.await.map_err(io::Error::other)? {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                return Err(sent.err().unwrap_or(error.into()));
            }
            written => written?,
        };
        self.finish_upload(&sent?, &layer.blob.digest, 0, Body::from("")).await?;
        Ok((layer, value))
    }

    /// Gives this repository the layers of another. Within one registry, no data is transferred.
    pub(crate) async fn copy_layers(&self, from: &Arc<Self>, layers: &[Layer]) -> Result<()> {
        let blobs = Vec::from_iter(layers.iter().map(|layer| layer.blob.clone()));
        let copy =
            |blob: Descriptor| async move { with_retries(|| self.copy_blob(from, &blob)).await };
        stream::iter(blobs).map(Ok).try_for_each_concurrent(COPIES_AT_ONCE, copy).await
    }

    async fn copy_blob(&self, from: &Arc<Self>, blob: &Descriptor) -> Result<()> {
        if self.has_blob(blob).await? {
            return Ok(());
        }
        // A registry lets a login mount only what that login may read, so the source is asked first:
        // the storage's login may read more than the caller.
        if from.name.registry() == self.name.registry() && from.has_blob(blob).await? {
            let mount = [("mount", blob.digest.as_str()), ("from", from.name.repository())];
            if self.begin_upload(&mount).await.is_ok_and(|it| it.status() == StatusCode::CREATED) {
                return Ok(());
            }
        }
        let (begun, content) =
            (self.begin_upload(&[]).await?, Body::wrap_stream(from.layer(blob)?));
        self.finish_upload(&begun, &blob.digest, blob.size, content).await
    }

    /// Makes the image exist under this repository's name. Its configuration is `base`, if there is
    /// one, with these layers and with `config` in place of its own.
    pub(crate) async fn push_image(
        &self,
        base: Option<&[u8]>,
        config: Option<&ImageConfig>,
        layers: &[Layer],
    ) -> Result<()> {
        let parsed = base.map(serde_json::from_slice::<Map<_, _>>).transpose();
        let mut file =
            Value::from(parsed.map_err(|_| RegistryError::UnsupportedFormat)?.unwrap_or_default());
        if let Some(config) = config {
            file["config"] = json!(ImageConfig { author: None, ..config.clone() });
            file["author"] = json!(config.author.as_deref().unwrap_or_default());
        }
        if base.is_none() {
            (file["os"], file["architecture"]) = (json!("linux"), json!(architecture()));
        }
        let digests = Vec::from_iter(layers.iter().map(|layer| layer.uncompressed));
        file["rootfs"] = json!({"type": "layers", "diff_ids": digests});
        // The time also keeps two images from sharing a manifest, with which both would be deleted.
        file["created"] = json!(jiff::Timestamp::now());
        // Drop the history, because its entries would have to match the new list of layers.
        file.as_object_mut().map(|file| file.remove("history"));

        let content = file.to_string();
        let config =
            Descriptor::new(media_type::CONFIG, Digest::of(&content), content.len() as u64);
        let blobs =
            Vec::from_iter(layers.iter().map(|layer| match layer.blob.media_type.as_str() {
                DOCKER_GZIP_LAYER => {
                    Descriptor { media_type: media_type::GZIP_LAYER.into(), ..layer.blob.clone() }
                }
                _ => layer.blob.clone(),
            }));
        let kind = media_type::MANIFEST;
        let manifest =
            json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": blobs});
        with_retries(|| async {
            let begun = self.begin_upload(&[]).await?;
            self.finish_upload(&begun, &config.digest, config.size, content.clone().into()).await?;
            let put =
                self.request(Method::PUT, &["manifests", self.name.digest().unwrap_or(self.tag())]);
            self.send(put.header(header::CONTENT_TYPE, kind).json(&manifest)).await.map(drop)
        })
        .await
    }

    async fn begin_upload(&self, query: &[(&str, &str)]) -> Result<Response> {
        let begin = self.request(Method::POST, &["blobs", "uploads", ""]).query(query);
        self.send(begin.header(header::CONTENT_LENGTH, 0)).await
    }

    /// Sends the last `size` bytes of the upload that the response `previous` belongs to.
    async fn finish_upload(
        &self,
        previous: &Response,
        digest: &str,
        size: u64,
        rest: Body,
    ) -> Result<()> {
        let put = self
            .session
            .request(Method::PUT, next_location(previous)?)
            .query(&[("digest", digest)]);
        let put = put.header(header::CONTENT_TYPE, "application/octet-stream");
        self.send(put.header(header::CONTENT_LENGTH, size).body(rest)).await.map(drop)
    }
}

fn next_location(response: &Response) -> Result<Url> {
    let location = response.headers().get(header::LOCATION).and_then(|it| it.to_str().ok());
    location.and_then(|it| response.url().join(it).ok()).ok_or(RegistryError::InvalidResponse)
}
