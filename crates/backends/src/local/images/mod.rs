//! Images from registries and archives, unpacked into layers that sandboxes share.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use sandgate_model::Image;

use super::{LocalConfig, jail::Jail};
use crate::{BackendError, Progress};

/// An image that is ready to be mounted.
pub(super) struct Unpacked {
    /// Folders under the backend's own, the topmost layer first.
    pub layers: Vec<PathBuf>,
    /// Each is `NAME=value`.
    pub env: Vec<String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
}

pub(super) struct Images;

impl Images {
    /// `folder` is the cache's own, and may not exist yet.
    pub(super) fn open(
        _folder: PathBuf,
        _config: &LocalConfig,
        _jail: Arc<Jail>,
    ) -> Result<Self, BackendError> {
        Ok(Self)
    }

    /// Gets the image and, if `pins` is given, hard-links a file into that folder. The image stays in
    /// the cache while any link to that file is left.
    pub(super) async fn acquire(
        &self,
        image: &Image,
        _owner: Option<&str>,
        _pins: Option<&Path>,
        _progress: &Progress,
    ) -> Result<Unpacked, BackendError> {
        let reference = &image.reference;
        Err(BackendError::permanent(format_args!("no image `{reference}`; `host` is built in")))
    }
}
