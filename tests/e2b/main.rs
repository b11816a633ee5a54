//! The E2B backend, against the stand-in for hosted E2B. `.ci/e2b` runs it.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

#[path = "../harness/mod.rs"]
mod harness;

mod faults;
mod placement;
mod templates;
mod wire;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use harness::{Gateway, Hosted, Sandbox, json};

const IMAGE: &str = "template:host";

/// With no faults but those that the test asks for. `settings` are more lines of the backend's table.
async fn on_e2b(settings: &str) -> (Gateway, Arc<Hosted>) {
    let hosted = Hosted::start().await;
    hosted.habits.flaky.store(false, Relaxed);
    (Gateway::builder().backends("").e2b("cloud", &hosted).config(settings).start().await, hosted)
}

async fn sandbox(gateway: &Gateway) -> Sandbox {
    gateway.sandbox_with(json!({"image": IMAGE})).await
}

#[tokio::test]
async fn rocks_sdks_run_their_job() {
    let hosted = Hosted::start().await;
    let suite = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../.ci/sdk"))
        .args(["-q", "tests/sdk/test_rock_job.py"])
        .env("SANDGATE_TEST_BIN", env!("CARGO_BIN_EXE_sandgate"))
        .env("SANDGATE_TEST_BACKEND", "e2b")
        .env("SANDGATE_TEST_BACKEND_SETTINGS", hosted.settings())
        .env("SANDGATE_TEST_IMAGE", &*harness::SYSTEM_IMAGE)
        .env("E2B_API_KEY", "any")
        .status();
    assert!(suite.unwrap().success());
}
