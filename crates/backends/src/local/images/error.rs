//! Why an image could not be had, or pushed.

use std::{error::Error as _, io, iter};

use oci_client::errors::{OciDistributionError, OciErrorCode};
use sandgate_model::ByteSize;
use tokio::task::JoinError;

use crate::BackendError;

pub(super) type Result<T> = std::result::Result<T, ImageError>;

/// No message quotes the body of a reply, because a caller can name any server as a registry.
#[derive(Debug, thiserror::Error)]
pub(super) enum ImageError {
    #[error("the name is not of the form `registry/repository:tag` in lower case ({0})")]
    Name(#[from] oci_client::ParseError),
    #[error("it is not in the cache, and the pull policy is `never`")]
    NotCached,
    #[error("the registry has no such image")]
    NotFound,
    #[error(
        "the registry denied access: the credentials are missing or wrong, or there is no such image"
    )]
    Denied,
    #[error("the registry is busy or failing (HTTP {0})")]
    Busy(u16),
    #[error("the registry cannot be reached: {0}")]
    Unreachable(String),
    #[error("the download broke off: {0}")]
    BrokeOff(String),
    #[error("it has no build for linux/{}", super::record::architecture())]
    OtherPlatform,
    #[error("it takes more than {0} when unpacked, which is the limit `images.max_size`")]
    TooLarge(ByteSize),
    #[error("the content of {0} does not match that digest")]
    Corrupt(String),
    #[error("{0}")]
    Invalid(String),
    #[error("its description is not valid: {0}")]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Io(io::Error),
    #[error(transparent)]
    Crashed(#[from] JoinError),
}

impl ImageError {
    pub(super) fn invalid(cause: impl Into<String>) -> Self {
        Self::Invalid(cause.into())
    }

    pub(super) fn is_transient(&self) -> bool {
        matches!(self, Self::Busy(_) | Self::BrokeOff(_))
    }

    /// `explain` puts the cause into a sentence.
    pub(super) fn report(&self, explain: impl FnOnce(&Self) -> String) -> BackendError {
        match self {
            _ if self.is_transient() => BackendError::retryable(explain(self)),
            _ => BackendError::permanent(explain(self)),
        }
    }

    fn from_status(status: u16) -> Self {
        match status {
            401 | 403 => Self::Denied,
            404 => Self::NotFound,
            408 | 429 | 500.. => Self::Busy(status),
            _ => Self::Invalid(format!("the registry answered with HTTP {status}")),
        }
    }
}

/// One of these can travel through a reader, inside an I/O error.
impl From<io::Error> for ImageError {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}

impl From<OciDistributionError> for ImageError {
    fn from(error: OciDistributionError) -> Self {
        use OciDistributionError as Oci;
        use OciErrorCode as Code;
        match error {
            Oci::AuthenticationFailure(_) | Oci::UnauthorizedError { .. } => Self::Denied,
            Oci::ImageManifestNotFoundError(_) => Self::OtherPlatform,
            Oci::ServerError { code, .. } => Self::from_status(code),
            Oci::RegistryError { envelope, .. } => match envelope.errors.first().map(|e| &e.code) {
                Some(Code::Denied | Code::Unauthorized) => Self::Denied,
                Some(Code::ManifestUnknown | Code::NameUnknown | Code::NotFound) => Self::NotFound,
                Some(Code::Toomanyrequests) => Self::Busy(429),
                Some(Code::Other(_)) | None => Self::invalid("the registry refused the request"),
                Some(code) => Self::Invalid(format!("the registry refused the request: {code:?}")),
            },
            Oci::RequestError(error) => match error.status() {
                Some(status) => Self::from_status(status.as_u16()),
                None => {
                    let causes = iter::successors(error.source(), |cause| (*cause).source());
                    Self::Unreachable(causes.last().map_or(error.to_string(), ToString::to_string))
                }
            },
            Oci::DigestError(_) => Self::invalid("the manifest does not match its digest"),
            Oci::UnsupportedSchemaVersionError(_) | Oci::UnsupportedMediaTypeError(_) => {
                Self::invalid("the manifest is in neither the OCI format nor Docker's second")
            }
            _ => Self::invalid("the server's answer is not that of an image registry"),
        }
    }
}
