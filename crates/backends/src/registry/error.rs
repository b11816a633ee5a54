//! Errors from pulling an image from a registry or pushing one to it.

use std::{io, time::Duration};

use reqwest::StatusCode;
use sandgate_model::architecture;
use serde::Deserialize;
use tokio::task::JoinError;

use super::limits::MAX_DOCUMENT_BYTES;
use crate::{BackendError, http};

pub(crate) type Result<T, E = RegistryError> = std::result::Result<T, E>;

/// No message quotes the body of a reply, because a caller can name any server as a registry.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RegistryError {
    #[error("the name is not of the form `registry/repository:tag` in lower case ({0})")]
    Name(#[from] oci_spec::distribution::ParseError),
    #[error(transparent)]
    PrivateAddress(#[from] PrivateAddress),
    #[error("the registry cannot be reached: {0}")]
    Unreachable(String),
    #[error("the connection to the registry broke off or timed out: {0}")]
    Interrupted(String),
    #[error("the registry is busy or failing (HTTP {status}){}", describe_wait(*retry_after))]
    Busy { status: u16, retry_after: Option<Duration> },
    #[error("the registry has no such image")]
    NotFound,
    #[error(
        "the registry denied access: the credentials are missing or wrong, or there is no such image"
    )]
    Denied,
    #[error("the operator's credential helper `{name}` {cause}")]
    Helper { name: String, cause: String },
    #[error(
        "the registry wants the operator's login sent to `{0}`, which is not in that login's \
         `token_hosts` or does not use TLS"
    )]
    TokenHost(String),
    #[error("the registry refused the request: {0:?}")]
    Refused(Code),
    #[error("the registry answered with HTTP {0}")]
    Status(u16),
    #[error("the server's answer is not that of an image registry")]
    InvalidResponse,
    #[error("its manifest, configuration or token is larger than {} MiB", MAX_DOCUMENT_BYTES >> 20)]
    TooLarge,
    #[error("its manifest is in neither the OCI format nor Docker's second")]
    UnsupportedFormat,
    #[error("it has no build for linux/{}", architecture())]
    UnsupportedPlatform,
    #[error("it has a digest that is not SHA-256")]
    UnsupportedDigest,
    #[error("the content of {0} does not match that digest")]
    Corrupt(String),
    /// A layer could not be made or read.
    #[error("{0}")]
    Content(io::Error),
    #[error(transparent)]
    Crashed(#[from] JoinError),
}

/// A request was about to go to an address that is not on the internet.
#[derive(Debug, thiserror::Error)]
#[error(
    "it leads to an address that is not on the internet, and the backend's `private_registries` does \
     not list its registry"
)]
pub(crate) struct PrivateAddress;

/// The error codes from the OCI distribution specification that say more than their HTTP status
/// does.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum Code {
    BlobUnknown,
    BlobUploadInvalid,
    BlobUploadUnknown,
    DigestInvalid,
    ManifestBlobUnknown,
    ManifestInvalid,
    NameInvalid,
    SizeInvalid,
    TagInvalid,
    Unsupported,
}

#[derive(Deserialize)]
struct ErrorBody {
    errors: Vec<ErrorEntry>,
}

#[derive(Deserialize)]
struct ErrorEntry {
    code: Code,
}

impl RegistryError {
    pub(super) fn from_response(
        status: StatusCode,
        retry_after: Option<Duration>,
        body: &[u8],
    ) -> Self {
        let parsed = serde_json::from_slice::<ErrorBody>(body).ok();
        match (status.as_u16(), parsed.and_then(|it| it.errors.into_iter().next())) {
            (401 | 403, _) => Self::Denied,
            (status @ (408 | 429 | 500..), _) => Self::Busy { status, retry_after },
            (_, Some(entry)) => Self::Refused(entry.code),
            (404, None) => Self::NotFound,
            (status, None) => Self::Status(status),
        }
    }

    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Busy { .. } | Self::Interrupted(_))
    }

    /// Converts to a backend error with the message "cannot `action`: cause".
    pub(crate) fn cannot(self, action: impl std::fmt::Display) -> BackendError {
        let message = format!("cannot {action}: {self}");
        if self.is_transient() {
            BackendError::retryable(message)
        } else {
            BackendError::permanent(message)
        }
    }
}

/// Unwraps a registry error that passed through a reader inside an I/O error.
impl From<io::Error> for RegistryError {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Content)
    }
}

impl From<reqwest::Error> for RegistryError {
    fn from(error: reqwest::Error) -> Self {
        if http::causes(&error).any(|cause| cause.is::<PrivateAddress>()) {
            return PrivateAddress.into();
        }
        let variant = if is_interruption(&error) { Self::Interrupted } else { Self::Unreachable };
        variant(http::root_cause(&error.without_url()))
    }
}

fn describe_wait(retry_after: Option<Duration>) -> String {
    let describe = |wait: Duration| {
        format!(" and asks for a wait of {} s; a login may raise its limit", wait.as_secs())
    };
    retry_after.map(describe).unwrap_or_default()
}

/// Whether a connection timed out or broke. An unknown name, a closed port or a bad certificate
/// usually means a wrong address, which a retry does not fix.
fn is_interruption(error: &reqwest::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let is_break = |mut error: &io::Error| {
        // `source` skips an I/O error that is wrapped directly in another, as in a TLS handshake.
        while let Some(inner) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
            error = inner;
        }
        matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
    };
    let is_not_http = http::causes(error)
        .any(|cause| cause.downcast_ref::<hyper::Error>().is_some_and(hyper::Error::is_parse));
    let was_connected =
        !error.is_connect() && (error.is_request() || error.is_body() || error.is_decode());
    error.is_timeout()
        || (was_connected && !is_not_http)
        || http::causes(error).filter_map(|cause| cause.downcast_ref()).any(is_break)
}
