//! A stand-in for hosted E2B: a second sandgate that serves the E2B dialect, behind a proxy that adds
//! what E2B's documentation and source say the hosted service does.

mod habits;

use std::sync::Arc;

use axum::Router;
pub use habits::{Habits, Seen};

use super::{Gateway, SYSTEM_IMAGE, serve_in_background};

/// When it is dropped, it fails the test if a sandbox is left on it.
pub struct Hosted {
    pub url: String,
    pub habits: Arc<Habits>,
    pub peer: Gateway,
}

impl Hosted {
    pub async fn start() -> Arc<Self> {
        let config =
            format!("[backends.peer]\nkind = 'local'\n[images]\n'{}' = 'host'", *SYSTEM_IMAGE);
        let peer = Box::pin(Gateway::builder().backends(&config).start()).await;
        let habits = Arc::new(Habits::new(&peer.url));
        let address =
            serve_in_background(Router::new().fallback(habits::answer).with_state(habits.clone()));
        Arc::new(Self { url: format!("http://{address}"), habits, peer })
    }

    /// The lines of a backend's table that point it here. Its gateway needs `E2B_API_KEY`, with any value.
    pub fn settings(&self) -> String {
        let rest = "creates_per_second = 100\nprivate_registries = ['127.0.0.1:*']";
        format!("api_url = '{0}'\nsandbox_url = '{0}'\n{rest}", self.url)
    }

    /// How many sandboxes run or are paused.
    pub async fn alive(&self) -> i64 {
        self.peer.count("SELECT COUNT(*) FROM sandboxes WHERE end_reason IS NULL AND experiment = 'customer'").await
    }
}

impl Drop for Hosted {
    fn drop(&mut self) {
        let alive = super::block_on(self.alive());
        assert!(alive == 0 || std::thread::panicking(), "{alive} sandboxes leaked on E2B");
    }
}
