//! The operating system and architecture that an image is built for.

use serde::Deserialize;

/// The architecture of this machine and of the embedded sandbox agent, as images and Kubernetes
/// spell it.
pub(crate) fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// A missing field matches every machine.
#[derive(Default, Deserialize)]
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
