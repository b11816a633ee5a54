//! Logs, traces and shutting down.

use axum::{Router, body::Bytes, routing::post};
use reqwest::Method;
use rustix::process::Signal;
use sandgate_harness::{Gateway, Reply, Value, eventually, json};

#[tokio::test]
async fn a_shutdown_lets_a_command_finish_and_records_it() {
    let mut gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let terminate = async {
        eventually("the command began", async || sandbox.read("/tmp/began").await.status == 200)
            .await;
        gateway.signal(Signal::TERM);
    };
    let (output, ()) =
        tokio::join!(sandbox.sh("touch /tmp/began; sleep 1; echo finished"), terminate);
    assert_eq!(output, "finished");
    assert!(gateway.wait().success());
    assert_eq!(
        gateway.count("SELECT COUNT(*) FROM operations WHERE operation = 'execute'").await,
        1
    );
}

#[tokio::test]
async fn a_log_line_carries_its_requests_id() {
    let gateway = Gateway::builder()
        .env("SANDGATE_LOG_FORMAT", "json")
        .env("RUST_LOG", "sandgate=info")
        .start()
        .await;
    let start = gateway.request(Method::POST, "/v1/sandboxes").header("X-Request-Id", "mine");
    let reply = Reply::to(start.json(&json!({"image": "host"}))).await;
    assert_eq!(reply.headers["x-request-id"], "mine");
    let log = gateway.log();
    let mut lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert!(lines.any(|line| line["span"]["request_id"] == "mine" && line["sandbox"] == reply.ok()["id"]), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn traces_reach_a_collector() {
    let (sender, mut exports) = tokio::sync::mpsc::unbounded_channel();
    let collector = Router::new()
        .route("/v1/traces", post(async move |body: Bytes| sender.send(body).unwrap()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, collector).into_future());

    let mut gateway = Gateway::builder().env("SANDGATE_OTLP_ENDPOINT", &endpoint).start().await;
    gateway.get("/v1/backends").await.ok();
    gateway.signal(Signal::TERM);
    assert!(gateway.wait().success());
    assert!(String::from_utf8_lossy(&exports.try_recv().unwrap()).contains("/v1/backends"));
}
