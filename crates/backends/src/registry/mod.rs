//! Talking to an image registry, for the backends that read one themselves.
//!
//! A caller can name any server as a registry. So [`reach`] limits where requests go, every answer has a
//! limit on its size, and no error quotes one. The client libraries for registries offer none of these.

mod error;
mod format;
mod limits;
mod platform;
mod reach;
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
    format::{Descriptor, Digest, Digesting, Manifest, Process, media_type},
    limits::MAX_DOCUMENT_BYTES,
    platform::{Platform, architecture},
    reach::Registries,
    session::Access,
};
use self::{
    error::Result,
    limits::DOCUMENT_TIMEOUT,
    session::{Session, success, whole},
};
use crate::{BackendError, http};

pub(crate) fn parse(image: &Image) -> std::result::Result<Reference, BackendError> {
    let name = &image.reference;
    name.parse()
        .map_err(|cause| BackendError::permanent(format_args!("`{name}` is not an image: {cause}")))
}

/// One image's place in a registry, as one caller sees it.
pub(crate) struct Repository {
    name: Reference,
    session: Session,
}

impl Repository {
    pub(crate) async fn open(image: &Image, access: Access, known: &Registries) -> Result<Self> {
        let name: Reference = image.reference.trim().parse()?;
        let longest_silence = match access {
            Access::Pull => Duration::from_secs(60),
            // A registry is silent for as long as an upload takes.
            Access::Push => Duration::from_secs(3600),
        };
        let route = known.route(&name, image.vouched, longest_silence).await?;
        let session = Session::new(route, name.repository(), access, image.credentials.clone());
        Ok(Self { name, session })
    }

    /// The configuration and the layers of the image's build for this machine.
    pub(crate) async fn image(&self) -> Result<(Vec<u8>, Vec<Descriptor>)> {
        let mut manifest = match self.name.digest() {
            Some(digest) => self.manifest_by_digest(digest).await?,
            None => Manifest::parse(&self.document("manifests", self.tag()).await?)?,
        };
        if manifest.is_index() {
            let build = manifest.build_for_this_machine().ok_or(RegistryError::OtherPlatform)?;
            manifest = self.manifest_by_digest(&build.digest).await?;
        }
        let config = manifest.config.ok_or(RegistryError::OtherFormat)?;
        Ok((self.verified("blobs", &config.digest).await?, manifest.layers))
    }

    /// Its reader must check it against the digest in the image's configuration, and stop at its size.
    pub(crate) async fn layer(
        &self,
        blob: &Descriptor,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + Unpin + use<>> {
        let digest = blob.digest.parse::<Digest>()?.to_string();
        let response = self.send(self.request(Method::GET, &["blobs", &digest])).await?;
        let broke_off = |error| RegistryError::BrokeOff(http::root_cause(&error));
        Ok(Box::pin(response.bytes_stream().map_err(broke_off).map_err(io::Error::other)))
    }

    pub(crate) async fn push_blob(&self, blob: &Descriptor, content: Body) -> Result<()> {
        let probe = self.session.send(self.request(Method::HEAD, &["blobs", &blob.digest])).await?;
        if probe.status() != StatusCode::NOT_FOUND {
            return success(probe).await.map(drop);
        }
        let begin = self.request(Method::POST, &["blobs", "uploads", ""]);
        let begun = self.send(begin.header(header::CONTENT_LENGTH, 0)).await?;
        let location = begun.headers().get(header::LOCATION).and_then(|it| it.to_str().ok());
        let location = location.and_then(|location| begun.url().join(location).ok());
        let upload = self
            .session
            .request(Method::PUT, location.ok_or(RegistryError::NoRegistry)?)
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
        Manifest::parse(&self.verified("manifests", digest).await?)
    }

    async fn verified(&self, kind: &str, digest: &str) -> Result<Vec<u8>> {
        let digest: Digest = digest.parse()?;
        let content = self.document(kind, &digest.to_string()).await?;
        if Digest::of(&content) == digest {
            Ok(content)
        } else {
            Err(RegistryError::Corrupt(digest.to_string()))
        }
    }

    async fn document(&self, kind: &str, name: &str) -> Result<Vec<u8>> {
        let get = self.request(Method::GET, &[kind, name]).timeout(DOCUMENT_TIMEOUT);
        whole(self.send(get.header(header::ACCEPT, media_type::READABLE)).await?).await
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let repository = ["v2"].into_iter().chain(self.name.repository().split('/'));
        let url = self.session.base().join(repository.chain(path.iter().copied()));
        self.session.request(method, url)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        success(self.session.send(request).await?).await
    }
}
