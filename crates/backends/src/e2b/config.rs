//! A `[backends.NAME]` table with `kind = "e2b"`.

use std::num::NonZeroU32;

use reqwest::Url;
use sandgate_model::{ByteSize, Seconds};
use serde::Deserialize;

use super::Result;
use crate::BackendError;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct E2bConfig {
    /// Both or neither, for a self-hosted E2B.
    api_url: Option<String>,
    sandbox_url: Option<String>,
    /// The variable that holds the API key.
    api_key_env: String,
    /// E2B's own timeout. It is renewed while a gateway is linked, so it is how long a sandbox outlives them all.
    pub(super) backstop_s: Seconds,
    /// Registries, beside loopback, that have no TLS.
    pub(super) plain_http: Vec<String>,

    // The plan's limits. The defaults are those of Pro.
    pub(super) creates_per_second: NonZeroU32,
    pub(super) max_run_s: Seconds,
    pub(super) max_cpus: u32,
    pub(super) max_memory: ByteSize,
    pub(super) builds_at_once: NonZeroU32,
}

impl Default for E2bConfig {
    fn default() -> Self {
        Self {
            api_url: None,
            sandbox_url: None,
            api_key_env: "E2B_API_KEY".into(),
            backstop_s: Seconds::new(900),
            plain_http: Vec::new(),
            creates_per_second: const { NonZeroU32::new(5).expect("above zero") },
            max_run_s: Seconds::new(24 * 3600),
            max_cpus: 8,
            max_memory: ByteSize::gib(8),
            builds_at_once: const { NonZeroU32::new(20).expect("above zero") },
        }
    }
}

impl E2bConfig {
    /// The API's URL, and that of the proxy in front of the sandboxes. `E2B_API_URL` is not read, since
    /// a user of the gateway has it set to the gateway.
    pub(super) fn urls(&self) -> Result<[Url; 2]> {
        let parse = |setting, text: &str| {
            let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
            url.ok_or_else(|| {
                BackendError::permanent(format_args!(
                    "{setting} must begin with https:// or http://"
                ))
            })
        };
        let (api, sandbox) = match (self.api_url.as_deref(), self.sandbox_url.as_deref()) {
            (None, None) => ("https://api.e2b.app", "https://sandbox.e2b.app"),
            (Some(api), Some(sandbox)) => (api, sandbox),
            _ => {
                return Err(BackendError::permanent(
                    "give both api_url and sandbox_url, or neither",
                ));
            }
        };
        Ok([parse("api_url", api)?, parse("sandbox_url", sandbox)?])
    }

    pub(super) fn api_key(&self) -> Result<String> {
        let key = std::env::var(&self.api_key_env).unwrap_or_default().trim().to_owned();
        let missing =
            || BackendError::permanent(format_args!("set {} to an E2B API key", self.api_key_env));
        Some(key).filter(|key| !key.is_empty()).ok_or_else(missing)
    }

    /// In whole seconds. E2B refuses a timeout above the plan's longest run.
    pub(super) fn timeout(&self) -> u64 {
        self.backstop_s.0.min(self.max_run_s.0).as_secs().max(1)
    }
}
