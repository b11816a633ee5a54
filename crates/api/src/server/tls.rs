//! Ends TLS, with a certificate and a key that are read again when their files change.

use std::{
    convert::Infallible,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::sleep,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        self, ServerConfig,
        crypto::CryptoProvider,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
    server::TlsStream,
};

/// The files are polled, since Kubernetes and certbot renew them by changing links that a watch would miss.
const READ_EVERY: Duration = Duration::from_secs(1);
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// The first byte that a TLS client sends.
const HANDSHAKE_RECORD: u8 = 22;
const USE_HTTPS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: text/plain\r\n\r\n\
                           this gateway speaks TLS: begin its URL with https://\n";
/// How much of a plain request is read, so that closing the connection does not discard the reply.
const MAX_DISCARDED_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, io::Error),
    #[error("{} holds no {} in PEM form", .0.display(), .1)]
    NotPem(PathBuf, &'static str),
    #[error("the TLS key does not belong to the first certificate in its chain")]
    Mismatch,
    #[error("cannot use the TLS certificate and key: {0}")]
    Unusable(rustls::Error),
}

pub struct Tls {
    files: Files,
    acceptor: Mutex<TlsAcceptor>,
}

struct Files {
    certificate: PathBuf,
    key: PathBuf,
}

/// The content of the two files.
#[derive(PartialEq)]
struct Pem {
    certificate: Vec<u8>,
    key: Vec<u8>,
}

impl Tls {
    pub async fn load(certificate: PathBuf, key: PathBuf) -> Result<Self, TlsError> {
        let files = Files { certificate, key };
        let acceptor = files.parse(&files.read().await?)?.into();
        Ok(Self { files, acceptor })
    }

    /// Does the handshake. A client that sends plain HTTP is told what to change.
    pub(super) async fn accept(&self, mut stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let mut first = [0];
        stream.peek(&mut first).await?;
        if first != [HANDSHAKE_RECORD] {
            stream.write_all(USE_HTTPS).await?;
            stream.shutdown().await?;
            tokio::io::copy(&mut stream.take(MAX_DISCARDED_BYTES), &mut tokio::io::sink()).await?;
            return Err(io::ErrorKind::InvalidData.into());
        }
        let handshake = self.acceptor.lock().accept(stream);
        handshake.await
    }

    /// The last good pair stays in use while the files are unusable, as they are halfway through a renewal.
    pub(super) async fn reload(&self) -> Infallible {
        let mut last = None;
        loop {
            sleep(READ_EVERY).await;
            let read = self.files.read().await.map_err(|error| error.to_string());
            if last.as_ref() == Some(&read) {
                continue;
            }
            let parsed = read
                .as_ref()
                .map_err(String::clone)
                .and_then(|pem| self.files.parse(pem).map_err(|error| error.to_string()));
            match parsed {
                Ok(acceptor) => *self.acceptor.lock() = acceptor,
                Err(cause) => tracing::warn!("the previous TLS certificate stays in use: {cause}"),
            }
            last = Some(read);
        }
    }
}

impl Files {
    async fn read(&self) -> Result<Pem, TlsError> {
        let read = async |path: &Path| match tokio::fs::read(path).await {
            Ok(bytes) => Ok(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).to_vec()),
            Err(error) => Err(TlsError::Unreadable(path.into(), error)),
        };
        Ok(Pem { certificate: read(&self.certificate).await?, key: read(&self.key).await? })
    }

    /// The parser's own errors are left out, since they may quote the key.
    fn parse(&self, pem: &Pem) -> Result<TlsAcceptor, TlsError> {
        let chain = CertificateDer::pem_slice_iter(&pem.certificate).collect::<Result<Vec<_>, _>>();
        let chain = (chain.ok().filter(|chain| !chain.is_empty()))
            .ok_or_else(|| TlsError::NotPem(self.certificate.clone(), "certificate"))?;
        let key = PrivateKeyDer::from_pem_slice(&pem.key)
            .map_err(|_| TlsError::NotPem(self.key.clone(), "unencrypted private key"))?;
        let provider = CryptoProvider::get_default().expect("the executable installs one").clone();
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let mut config = config.map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => TlsError::Mismatch,
            other => TlsError::Unusable(other),
        })?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Arc::new(config).into())
    }
}
