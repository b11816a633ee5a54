//! The settings of a backend with `kind = "local"`.

use std::num::NonZero;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LocalConfig {
    /// How many processes and threads one sandbox may have.
    pub max_processes: NonZero<u32>,
}

impl Default for LocalConfig {
    fn default() -> Self {
        Self { max_processes: NonZero::new(4096).expect("it is not zero") }
    }
}
