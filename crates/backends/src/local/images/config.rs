//! The `images` section of a local backend's configuration.

use sandgate_model::ByteSize;
use serde::Deserialize;

use crate::registry::Registries;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImagesConfig {
    /// When the cache exceeds this size, unused images are evicted.
    pub cache_size: ByteSize,
    /// The maximum unpacked size of one image.
    pub max_size: ByteSize,
    /// Registries, as `host` or `host:port`, to reach without TLS.
    pub plain_http: Vec<String>,
    /// Registries that any API key may use although they are not on the internet.
    pub private_registries: Vec<String>,
}

impl ImagesConfig {
    pub(super) fn registries(&self) -> Registries {
        Registries { plain_http: self.plain_http.clone(), private: self.private_registries.clone() }
    }
}

impl Default for ImagesConfig {
    fn default() -> Self {
        Self {
            cache_size: ByteSize::gib(50),
            max_size: ByteSize::gib(64),
            plain_http: Vec::new(),
            private_registries: Vec::new(),
        }
    }
}
