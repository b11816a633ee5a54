//! Errors from pulling, importing or pushing an image.

use std::io;

use oci_spec::distribution::ParseError;
use sandgate_model::ByteSize;
use tokio::task::JoinError;

use crate::{BackendError, registry::RegistryError};

pub(super) type Result<T> = std::result::Result<T, ImageError>;

#[derive(Debug, thiserror::Error)]
pub(super) enum ImageError {
    #[error(transparent)]
    Registry(#[from] RegistryError),
    #[error("it is not in the cache, and the pull policy is `never`")]
    NotCached,
    #[error("it takes more than {0} when unpacked, which is the limit `images.max_size`")]
    TooLarge(ByteSize),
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

    fn is_transient(&self) -> bool {
        matches!(self, Self::Registry(error) if error.is_transient())
    }

    /// Converts to a backend error, whose message `explain` builds from the cause.
    pub(super) fn report(&self, explain: impl FnOnce(&Self) -> String) -> BackendError {
        match self {
            _ if self.is_transient() => BackendError::retryable(explain(self)),
            _ => BackendError::permanent(explain(self)),
        }
    }
}

/// Unwraps a registry error that passed through a reader inside an I/O error.
impl From<io::Error> for ImageError {
    fn from(error: io::Error) -> Self {
        error.downcast().map_or_else(Self::Io, Self::Registry)
    }
}

impl From<ParseError> for ImageError {
    fn from(error: ParseError) -> Self {
        Self::Registry(error.into())
    }
}
