//! A sandbox that ends while its commit is still uploading.

use std::{
    fs,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::Bytes,
    extract::DefaultBodyLimit,
    http::{Method, StatusCode, header},
    response::IntoResponse,
};
use sandgate_harness::{
    Gateway, Sandbox, eventually, eventually_within, json, serve_in_background, within,
};
use tokio::sync::watch;

use crate::{named, run};

const PROMPTLY: Duration = Duration::from_secs(20);

/// Accepts pushes, but answers no upload until it is released or dropped.
struct SlowRegistry {
    image_name: String,
    blobs: Arc<Mutex<Vec<Bytes>>>,
    released: watch::Sender<bool>,
}

impl SlowRegistry {
    fn start() -> Self {
        let blobs = Arc::new(Mutex::new(Vec::new()));
        let (released, mut is_released) = watch::channel(false);
        let received = blobs.clone();
        let handle = async move |method: Method, body: Bytes| match method {
            Method::POST => (StatusCode::ACCEPTED, [(header::LOCATION, "/upload")]).into_response(),
            Method::PATCH => {
                received.lock().unwrap().push(body);
                is_released.wait_for(|released| *released).await.ok();
                (StatusCode::ACCEPTED, [(header::LOCATION, "/upload")]).into_response()
            }
            Method::HEAD => StatusCode::NOT_FOUND.into_response(),
            _ => StatusCode::OK.into_response(),
        };
        let address =
            serve_in_background(Router::new().fallback(handle).layer(DefaultBodyLimit::disable()));
        Self { image_name: format!("{address}/result:1"), blobs, released }
    }
}

/// Starts a sandbox with `max_lifetime_s`, and calls `end` while the registry holds the commit's first upload.
async fn commit_outlasts(max_lifetime_s: u64, end: impl AsyncFnOnce(&Sandbox)) {
    let gateway = Gateway::start().await;
    let registry = SlowRegistry::start();
    let start = json!({"image": named("a").load(&gateway), "max_lifetime_s": max_lifetime_s});
    let sandbox = gateway.sandbox_with(start).await;
    sandbox.sh("echo written-before-the-commit >/result").await;

    let body = json!({"sandbox_id": sandbox.id, "image_tag": registry.image_name, "username": "a", "password": "b"});
    let commit = gateway.post("/apis/envs/sandbox/v1/commit", body);
    let end_meanwhile = async {
        eventually("the upload began", async || !registry.blobs.lock().unwrap().is_empty()).await;
        end(&sandbox).await;
        let is_gone = async || !gateway.local_machines().contains(&sandbox.id);
        eventually_within(PROMPTLY, "the machine is gone", is_gone).await;
        registry.released.send_replace(true);
    };
    let reply = tokio::join!(commit, end_meanwhile).0.ok();
    assert_eq!(reply["result"]["phase"], "SUCCEEDED", "{reply}");

    // The sandbox's own layer is packed last, after its machine has gone.
    let own_layer = gateway.folder().join("layer.gz");
    fs::write(&own_layer, registry.blobs.lock().unwrap().last().unwrap()).unwrap();
    assert!(run(Command::new("zcat").arg(own_layer)).contains("written-before-the-commit"));
}

#[tokio::test]
async fn a_stop_does_not_wait_for_a_commit_and_the_commit_succeeds() {
    commit_outlasts(600, async |sandbox| {
        assert_eq!(within(PROMPTLY, "the stop returns", sandbox.stop()).await["state"], "stopped");
    })
    .await;
}

#[tokio::test]
async fn the_end_of_a_lifetime_does_not_wait_for_a_commit_and_the_commit_succeeds() {
    commit_outlasts(10, async |sandbox| {
        assert_eq!(sandbox.ended().await["end_reason"], "lifetime");
    })
    .await;
}
