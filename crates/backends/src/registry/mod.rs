//! A client for image registries, for the backends that read or push images themselves.
//!
//! A caller can name any server as a registry. Therefore [`routing`] limits where requests may go,
//! every response has a size limit, and no error quotes a response. The existing client libraries
//! offer none of these protections.

mod error;
mod format;
mod limits;
mod platform;
mod routing;
mod session;

use std::{io, time::Duration};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
pub(crate) use oci_spec::distribution::Reference;
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode, header};
use sandgate_model::Image;
use serde_json::json;

pub(crate) use self::{
    error::RegistryError,
    format::{Descriptor, Digest, DigestWriter, Manifest, ProcessConfig, media_type},
    limits::MAX_DOCUMENT_BYTES,
    platform::{Platform, architecture},
    routing::Registries,
    session::Access,
};
use self::{
    error::Result,
    limits::DOCUMENT_TIMEOUT,
    session::{Session, read_body, require_success},
};
use crate::{BackendError, http};

pub(crate) fn parse(image: &Image) -> std::result::Result<Reference, BackendError> {
    let name = &image.reference;
    name.parse()
        .map_err(|cause| BackendError::permanent(format_args!("`{name}` is not an image: {cause}")))
}

/// A client for one image in a registry, using one caller's credentials.
pub(crate) struct Repository {
    name: Reference,
    session: Session,
}

impl Repository {
    pub(crate) async fn open(
        image: &Image,
        access: Access,
        registries: &Registries,
    ) -> Result<Self> {
        let name: Reference = image.reference.trim().parse()?;
        let read_timeout = match access {
            Access::Pull => Duration::from_secs(60),
            // A registry sends nothing until an upload has finished.
            Access::Push => Duration::from_secs(3600),
        };
        let route = registries.route(&name, image.vouched, read_timeout).await?;
        let session = Session::new(route, name.repository(), access, image.credentials.clone());
        Ok(Self { name, session })
    }

    /// Fetches the configuration and the list of layers of the image's build for this machine's
    /// platform.
    pub(crate) async fn image(&self) -> Result<(Vec<u8>, Vec<Descriptor>)> {
        let mut manifest = match self.name.digest() {
            Some(digest) => self.manifest_by_digest(digest).await?,
            None => Manifest::parse(&self.fetch_document("manifests", self.tag()).await?)?,
        };
        if manifest.is_index() {
            let build =
                manifest.build_for_this_machine().ok_or(RegistryError::UnsupportedPlatform)?;
            manifest = self.manifest_by_digest(&build.digest).await?;
        }
        let config = manifest.config.ok_or(RegistryError::UnsupportedFormat)?;
        Ok((self.fetch_verified("blobs", &config.digest).await?, manifest.layers))
    }

    /// Streams a layer. The caller must stop reading at the layer's size, and check the content
    /// against the digest in the image's configuration.
    pub(crate) async fn layer(
        &self,
        blob: &Descriptor,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + Unpin + use<>> {
        let digest = blob.digest.parse::<Digest>()?.to_string();
        let response = self.send(self.request(Method::GET, &["blobs", &digest])).await?;
        let interrupted = |error| RegistryError::Interrupted(http::root_cause(&error));
        Ok(Box::pin(response.bytes_stream().map_err(interrupted).map_err(io::Error::other)))
    }

    pub(crate) async fn push_blob(&self, blob: &Descriptor, content: Body) -> Result<()> {
        let probe = self.session.send(self.request(Method::HEAD, &["blobs", &blob.digest])).await?;
        if probe.status() != StatusCode::NOT_FOUND {
            return require_success(probe).await.map(drop);
        }
        let begin = self.request(Method::POST, &["blobs", "uploads", ""]);
        let begun = self.send(begin.header(header::CONTENT_LENGTH, 0)).await?;
        let location = begun.headers().get(header::LOCATION).and_then(|it| it.to_str().ok());
        let location = location.and_then(|location| begun.url().join(location).ok());
        let upload = self
            .session
            .request(Method::PUT, location.ok_or(RegistryError::InvalidResponse)?)
            .query(&[("digest", &blob.digest)])
            .header(header::CONTENT_TYPE, "application/octet-stream")
            .header(header::CONTENT_LENGTH, blob.size);
        self.send(upload.body(content)).await.map(drop)
    }

    pub(crate) async fn push_manifest(
        &self,
        config: &Descriptor,
        layers: &[Descriptor],
    ) -> Result<()> {
        let kind = media_type::MANIFEST;
        let manifest =
            json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers});
        let put =
            self.request(Method::PUT, &["manifests", self.name.digest().unwrap_or(self.tag())]);
        self.send(put.header(header::CONTENT_TYPE, kind).json(&manifest)).await.map(drop)
    }

    fn tag(&self) -> &str {
        self.name.tag().unwrap_or("latest")
    }

    async fn manifest_by_digest(&self, digest: &str) -> Result<Manifest> {
        Manifest::parse(&self.fetch_verified("manifests", digest).await?)
    }

    async fn fetch_verified(&self, kind: &str, digest: &str) -> Result<Vec<u8>> {
        let digest: Digest = digest.parse()?;
        let content = self.fetch_document(kind, &digest.to_string()).await?;
        if Digest::of(&content) == digest {
            Ok(content)
        } else {
            Err(RegistryError::Corrupt(digest.to_string()))
        }
    }

    async fn fetch_document(&self, kind: &str, name: &str) -> Result<Vec<u8>> {
        let get = self.request(Method::GET, &[kind, name]).timeout(DOCUMENT_TIMEOUT);
        read_body(self.send(get.header(header::ACCEPT, media_type::READABLE)).await?).await
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let repository = ["v2"].into_iter().chain(self.name.repository().split('/'));
        let url = self.session.base().join(repository.chain(path.iter().copied()));
        self.session.request(method, url)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        require_success(self.session.send(request).await?).await
    }
}
