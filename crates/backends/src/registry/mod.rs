//! A client for image registries, for the backends that read or push images themselves.
//!
//! A caller can name any server as a registry. Therefore [`routing`] limits where requests may go,
//! every response has a size limit, and no error quotes a response. The existing client libraries
//! offer none of these protections.

mod credentials;
mod download;
mod error;
mod file;
mod format;
mod limits;
mod platform;
mod push;
mod retry;
mod routing;
mod session;

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
pub(crate) use oci_spec::distribution::Reference;
use reqwest::{Method, RequestBuilder, Response, header};
use sandgate_model::{Credentials, Image};

pub use self::{
    credentials::IDENTITY_TOKEN_USER,
    file::download_file,
    push::{check_storage, delete_stored_image},
};
use self::{
    download::Download,
    limits::DOCUMENT_TIMEOUT,
    session::{Session, read_body, require_success},
};
pub(crate) use self::{
    error::{RegistryError, Result},
    format::{ConfigFile, Descriptor, Digest, DigestWriter, Manifest, Tee, media_type},
    limits::MAX_DOCUMENT_BYTES,
    platform::Platform,
    push::Layer,
    retry::with_retries,
    routing::Registries,
    session::Access,
};
use crate::{BackendError, Described};

pub(crate) fn parse(image: &Image) -> std::result::Result<Reference, BackendError> {
    let name = &image.reference;
    name.parse()
        .map_err(|cause| BackendError::permanent(format_args!("`{name}` is not an image: {cause}")))
}

/// Returns the current username and password of the image's login, for a service that pulls the
/// image on the gateway's behalf.
pub(crate) async fn credentials_for(image: &Image) -> Result<Option<Credentials>, BackendError> {
    credentials::fetch(image.credentials.as_ref(), None).await.map_err(BackendError::permanent)
}

/// Reads an image's configuration, and none of its layers.
pub(crate) async fn describe(
    image: &Image,
    registries: &Registries,
) -> Result<Described, BackendError> {
    let read = async {
        let RemoteImage { digest, config, .. } =
            Repository::open(image, Access::Pull, registries).await?.image().await?;
        let file: ConfigFile =
            serde_json::from_slice(&config).map_err(|_| RegistryError::UnsupportedFormat)?;
        let (id, digest) = (Digest::of(config).to_string(), Some(digest.to_string()));
        Result::<_>::Ok(Described { id, digest, config: file.config() })
    };
    read.await.map_err(|error| error.cannot(format_args!("read the image `{}`", image.reference)))
}

/// An image's build for this machine's platform.
pub(crate) struct RemoteImage {
    /// The digest of the manifest or index that the image's name refers to.
    pub digest: Digest,
    pub config: Vec<u8>,
    pub layers: Vec<Descriptor>,
}

/// A client for one image in a registry, using the image's login.
pub(crate) struct Repository {
    name: Reference,
    session: Session,
    /// The media type of the layers that are pushed. Old clients read only gzip, but nodes unpack zstd
    /// several times faster, so the storage has that.
    pub layer_type: &'static str,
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
        let for_storage =
            image.storage().map(|storage| Registries::default().with_storage(storage));
        let registries = for_storage.as_ref().unwrap_or(registries);
        let route = registries.route(&name, image.vouched, read_timeout).await?;
        let session = Session::new(route, name.repository(), access, image.credentials.clone());
        let layer_type = image.storage().map_or(media_type::GZIP_LAYER, |_| media_type::ZSTD_LAYER);
        Ok(Self { name, session, layer_type })
    }

    /// Asks which manifest the name refers to, with a HEAD request, which Docker Hub does not count
    /// as a pull. Returns `None` if the registry does not say, and [`Self::image`] must be used.
    pub(crate) async fn current_digest(&self) -> Result<Option<Digest>> {
        let name = self.name.digest().unwrap_or(self.tag());
        let head = || self.send(self.document_request(Method::HEAD, "manifests", name));
        match with_retries(head).await {
            Ok(response) => {
                let digest = response.headers().get("docker-content-digest");
                Ok(digest.and_then(|digest| digest.to_str().ok()?.parse().ok()))
            }
            // 501 means that the registry does not implement HEAD.
            Err(RegistryError::Busy { status: 501, .. }) => Ok(None),
            Err(error) if error.is_transient() => Err(error),
            Err(_) => Ok(None),
        }
    }

    pub(crate) async fn image(&self) -> Result<RemoteImage> {
        let named = match self.name.digest() {
            Some(digest) => self.fetch_verified("manifests", digest).await?,
            None => self.fetch_document("manifests", self.tag()).await?,
        };
        let mut manifest = Manifest::parse(&named)?;
        if manifest.is_index() {
            let build =
                manifest.build_for_this_machine().ok_or(RegistryError::UnsupportedPlatform)?;
            manifest = Manifest::parse(&self.fetch_verified("manifests", &build.digest).await?)?;
        }
        let config = manifest.config.ok_or(RegistryError::UnsupportedFormat)?;
        let config = self.fetch_verified("blobs", &config.digest).await?;
        Ok(RemoteImage { digest: Digest::of(named), config, layers: manifest.layers })
    }

    /// Streams a layer, up to its declared size. The caller must check the content against the
    /// digest in the image's configuration.
    pub(crate) fn layer(
        self: &Arc<Self>,
        blob: &Descriptor,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + Unpin + use<>> {
        let download = Download::new(self.clone(), blob.digest.parse()?, blob.size);
        let chunks = stream::try_unfold(download, |mut download| async move {
            let chunk = download.next_chunk().await.map_err(io::Error::other)?;
            Ok(chunk.map(|chunk| (chunk, download)))
        });
        // A decompressor may read again after the end.
        Ok(Box::pin(chunks.fuse()))
    }

    fn tag(&self) -> &str {
        self.name.tag().unwrap_or("latest")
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
        with_retries(|| async {
            read_body(self.send(self.document_request(Method::GET, kind, name)).await?).await
        })
        .await
    }

    fn document_request(&self, method: Method, kind: &str, name: &str) -> RequestBuilder {
        let request = self.request(method, &[kind, name]).timeout(DOCUMENT_TIMEOUT);
        request.header(header::ACCEPT, media_type::READABLE)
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
