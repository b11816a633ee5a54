//! The operating system and architecture that an image is built for.

use sandgate_model::architecture;
use serde::Deserialize;

/// A missing field matches every machine.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    os: String,
    architecture: String,
}

impl Platform {
    pub(crate) fn is_this_machine(&self) -> bool {
        ["", "linux"].contains(&&*self.os) && ["", architecture()].contains(&&*self.architecture)
    }
}
