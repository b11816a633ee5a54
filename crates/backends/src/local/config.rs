//! The settings of a backend with `kind = "local"`.

use std::num::NonZero;

use serde::Deserialize;

use super::{images::ImagesConfig, network::NetworkConfig};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LocalConfig {
    /// How many processes and threads one sandbox may have.
    pub max_processes: NonZero<u32>,
    pub images: ImagesConfig,
    pub network: NetworkConfig,
}

impl Default for LocalConfig {
    fn default() -> Self {
        Self {
            max_processes: NonZero::new(4096).expect("it is not zero"),
            images: ImagesConfig::default(),
            network: NetworkConfig::default(),
        }
    }
}
