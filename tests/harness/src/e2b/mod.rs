//! A stand-in for hosted E2B: a second sandgate that serves the E2B dialect, behind a proxy that adds
//! what E2B's documentation and source say the hosted service does.

mod builds;
mod proxy;
mod saved_state;

use std::sync::Arc;

use axum::Router;
pub use proxy::{E2bProxy, RecordedRequest};

use crate::{Gateway, SYSTEM_IMAGE, serve_in_background};

/// Dropping the stand-in fails the test if it still has a sandbox.
pub struct E2bStandIn {
    pub url: String,
    pub proxy: Arc<E2bProxy>,
    /// The sandgate that runs the sandboxes.
    pub upstream: Gateway,
}

impl E2bStandIn {
    pub async fn start() -> Arc<Self> {
        let config =
            format!("[backends.upstream]\nkind = 'local'\n[images]\n'{}' = 'host'", *SYSTEM_IMAGE);
        let upstream = Box::pin(Gateway::builder().backends(&config).start()).await;
        let proxy = Arc::new(E2bProxy::new(&upstream.url));
        let address =
            serve_in_background(Router::new().fallback(proxy::handle).with_state(proxy.clone()));
        Arc::new(Self { url: format!("http://{address}"), proxy, upstream })
    }

    /// The settings that point an E2B backend at this stand-in. The gateway also needs `E2B_API_KEY`, with any value.
    pub fn settings(&self) -> String {
        let rest = "creates_per_second = 100\nprivate_registries = ['127.0.0.1:*']";
        // The stand-in's sandboxes run on this machine.
        let architecture =
            if cfg!(target_arch = "aarch64") { "architecture = 'aarch64'\n" } else { "" };
        format!("api_url = '{0}'\nsandbox_url = '{0}'\n{architecture}{rest}", self.url)
    }

    /// How many sandboxes run or are paused.
    pub async fn live_sandboxes(&self) -> i64 {
        self.upstream.count("SELECT COUNT(*) FROM sandboxes WHERE end_reason IS NULL AND experiment = 'customer'").await
    }
}

impl Drop for E2bStandIn {
    fn drop(&mut self) {
        let alive = crate::block_on(self.live_sandboxes());
        assert!(alive == 0 || std::thread::panicking(), "{alive} sandboxes leaked on E2B");
    }
}
