//! The local backend, as whoever runs the tests. `main_as_root.rs` repeats these checks for each kind of user.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

#[macro_use]
mod checks;

use sandgate_harness::{Gateway, json};

every_check!(Gateway::builder());

#[tokio::test]
async fn what_the_machine_cannot_give_is_refused_by_name() {
    let gateway = Gateway::start().await;
    for (field, value, cause) in [("gpus", json!(1), "GPU"), ("memory", json!("1M"), "16Mi")] {
        let refusal = gateway.post("/v1/sandboxes", json!({"image": "host", field: value})).await;
        assert!(refusal.status >= 400 && refusal.text().contains(cause), "{refusal:?}");
    }
}

#[tokio::test]
async fn the_data_folder_may_have_any_name() {
    let scratch = tempfile::tempdir().unwrap();
    let data = scratch.path().join("a,b:c d\\é".repeat(20));
    let gateway = Gateway::builder().env("SANDGATE_DATA_DIR", data.to_str().unwrap()).start().await;
    assert_eq!(gateway.sandbox().await.sh("echo ok").await, "ok");
}
