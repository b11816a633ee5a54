//! The E2B backend, against the stand-in for hosted E2B. `.ci/e2b` runs it.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod faults;
mod placement;
mod saved_state;
mod servers;
mod snapshots;
mod templates;
mod wire;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use sandgate_harness::{E2bStandIn, Gateway, Sandbox, json};

const IMAGE: &str = "template:host";

/// With no faults but those that the test asks for. `settings` are more lines of the backend's table.
async fn on_e2b(settings: &str) -> (Gateway, Arc<E2bStandIn>) {
    let stand_in = E2bStandIn::start().await;
    stand_in.proxy.flaky.store(false, Relaxed);
    (
        Gateway::builder().backends("").e2b("cloud", &stand_in).config(settings).start().await,
        stand_in,
    )
}

async fn sandbox(gateway: &Gateway) -> Sandbox {
    gateway.sandbox_with(json!({"image": IMAGE})).await
}

#[tokio::test]
async fn rocks_sdks_run_their_job() {
    let stand_in = E2bStandIn::start().await;
    let suite = std::process::Command::new(sandgate_harness::repository_file(".ci/sdk"))
        .args(["-q", "tests/sdk/test_rock_job.py"])
        .env("SANDGATE_TEST_BIN", sandgate_harness::executable())
        .env("SANDGATE_TEST_BACKEND", "e2b")
        .env("SANDGATE_TEST_BACKEND_SETTINGS", stand_in.settings())
        .env("SANDGATE_TEST_IMAGE", &*sandgate_harness::SYSTEM_IMAGE)
        .env("E2B_API_KEY", "any")
        .status();
    assert!(suite.unwrap().success());
}
