//! Servers that differ from hosted E2B.

use std::sync::atomic::Ordering::Relaxed;

use sandgate_harness::{Gateway, json};

use crate::{on_e2b, sandbox, templates::image};

#[tokio::test]
async fn the_open_source_server_builds_starts_and_resumes_sandboxes() {
    let (gateway, stand_in) = on_e2b("").await;
    stand_in.proxy.is_self_hosted.store(true, Relaxed);
    let built = gateway.sandbox_with(json!({"image": image(&gateway)})).await;
    built.post("/pause", json!({})).await.ok();
    // This replica's first call is a resume.
    let replica = gateway.replica();
    replica.attach(&json!(built.id)).post("/resume", json!({})).await.ok();
    assert_eq!(built.sh("echo ok").await, "ok");

    stand_in.proxy.requests.lock().unwrap().clear();
    sandbox(&gateway).await;
    let requests = stand_in.proxy.requests.lock().unwrap();
    assert!(!requests.iter().any(|it| it.method == "POST" && it.uri.path().starts_with("/v2")));
}

#[tokio::test]
async fn a_gateway_of_another_architecture_refuses_to_start() {
    let other = if cfg!(target_arch = "x86_64") { "aarch64" } else { "x86_64" };
    let scratch = Gateway::builder().backends("").start().await;
    let config = scratch.folder().join("other.toml");
    let urls = "api_url = 'http://127.0.0.1:1'\nsandbox_url = 'http://127.0.0.1:1'";
    let table = format!("[backends.cloud]\nkind = 'e2b'\narchitecture = '{other}'\n{urls}");
    std::fs::write(&config, table).unwrap();
    let mut serve = scratch.cli(&["serve"]);
    let output = serve.env("SANDGATE_CONFIG", &config).env("E2B_API_KEY", "any").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert!(message.contains(&format!("run the {other} build of sandgate")), "{message}");
}
