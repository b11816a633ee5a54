//! A `[backends.NAME]` table with `kind = "e2b"`.

use std::num::NonZeroU32;

use sandgate_model::{ByteSize, HttpUrl, Resources, Seconds};
use serde::Deserialize;

use crate::{BackendError, error::Result, registry::Registries};

const HOSTED: [&str; 2] = ["https://api.e2b.app", "https://sandbox.e2b.app"];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct E2bConfig {
    /// The URLs of a self-hosted E2B. Set both `api_url` and `sandbox_url`, or neither.
    api_url: Option<HttpUrl>,
    sandbox_url: Option<HttpUrl>,
    /// The architecture of E2B's machines, which is x86-64 on hosted E2B.
    architecture: Architecture,
    /// The environment variable that holds the API key.
    api_key_env: String,
    /// The sandbox's timeout on E2B. A connected gateway keeps renewing it, so this is how long a
    /// sandbox keeps running after the last gateway has gone.
    pub(super) backstop_s: Seconds,
    /// Registries to reach without TLS, in addition to those on loopback.
    plain_http: Vec<String>,
    /// Registries that any API key may use although they are not on the internet.
    private_registries: Vec<String>,

    // The plan's limits. The defaults are those of E2B's Pro plan.
    pub(super) creates_per_second: NonZeroU32,
    pub(super) max_run_s: Seconds,
    pub(super) max_cpus: u32,
    pub(super) max_memory: ByteSize,
    pub(super) builds_at_once: NonZeroU32,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Architecture {
    X86_64,
    Aarch64,
}

impl Default for E2bConfig {
    fn default() -> Self {
        Self {
            api_url: None,
            sandbox_url: None,
            architecture: Architecture::X86_64,
            api_key_env: "E2B_API_KEY".into(),
            backstop_s: Seconds::new(900),
            plain_http: Vec::new(),
            private_registries: Vec::new(),
            creates_per_second: const { NonZeroU32::new(5).expect("above zero") },
            max_run_s: Seconds::new(24 * 3600),
            max_cpus: 8,
            max_memory: ByteSize::gib(8),
            builds_at_once: const { NonZeroU32::new(20).expect("above zero") },
        }
    }
}

impl E2bConfig {
    /// Returns the URLs of the API and of the proxy in front of the sandboxes. `E2B_API_URL` is
    /// ignored, because the gateway's users set it to the gateway's own address.
    pub(super) fn urls(&self) -> Result<[HttpUrl; 2]> {
        match (&self.api_url, &self.sandbox_url) {
            (None, None) => Ok(HOSTED.map(|url| url.parse().expect("it is a URL"))),
            (Some(api), Some(sandbox)) => Ok([api.clone(), sandbox.clone()]),
            _ => Err(BackendError::permanent("give both api_url and sandbox_url, or neither")),
        }
    }

    /// Fails unless E2B's machines can run the sandbox agent, which is built for the gateway's own
    /// architecture.
    pub(super) fn check_architecture(&self) -> Result<()> {
        let ours = std::env::consts::ARCH;
        let theirs = match self.architecture {
            Architecture::X86_64 => "x86_64",
            Architecture::Aarch64 => "aarch64",
        };
        if ours == theirs {
            return Ok(());
        }
        Err(BackendError::permanent(format_args!(
            "E2B's machines are {theirs} and cannot run the sandbox agent of this {ours} gateway: \
             run the {theirs} build of sandgate, or set `architecture = \"{ours}\"` if your own \
             E2B has {ours} machines"
        )))
    }

    pub(super) fn registries(&self) -> Registries {
        Registries { plain_http: self.plain_http.clone(), private: self.private_registries.clone() }
    }

    pub(super) fn api_key(&self) -> Result<String> {
        let key = std::env::var(&self.api_key_env).unwrap_or_default().trim().to_owned();
        let missing =
            || BackendError::permanent(format_args!("set {} to an E2B API key", self.api_key_env));
        Some(key).filter(|key| !key.is_empty()).ok_or_else(missing)
    }

    /// Rounds up to a size that E2B offers: 1 vCPU or an even number of them, and an even number of
    /// MiB, at least 128.
    pub(super) fn size_for(&self, asked: &Resources) -> Result<Resources> {
        let cpus = match asked.burst_millicpus.unwrap_or(asked.millicpus).div_ceil(1000) {
            ..=1 => 1,
            more => more.next_multiple_of(2),
        };
        let memory = ByteSize::mib(asked.memory.0.div_ceil(1 << 20).max(128).next_multiple_of(2));
        let (max_cpus, max_memory) = (self.max_cpus, self.max_memory);
        if asked.gpus > 0 {
            Err(BackendError::permanent("E2B has no GPUs"))
        } else if cpus > max_cpus || memory > max_memory {
            Err(BackendError::permanent(format_args!(
                "the E2B plan allows {max_cpus} vCPUs and {max_memory} at most"
            )))
        } else {
            Ok(Resources { millicpus: cpus * 1000, memory, ..Resources::default() })
        }
    }

    /// The sandbox's timeout in whole seconds. It is capped because E2B refuses a timeout above the
    /// plan's longest run.
    pub(super) fn timeout(&self) -> u64 {
        self.backstop_s.0.min(self.max_run_s.0).as_secs().max(1)
    }
}
