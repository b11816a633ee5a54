//! Pausing and resuming.

use std::time::Duration;

use sandgate_harness::{Gateway, json};
use sandgate_model::Keeps;

use crate::capabilities::{has_background_process, pause_or_refusal, start_background_process};

#[tokio::test]
async fn a_pause_keeps_what_the_backend_says_and_any_replica_resumes_it() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox_with(json!({"env": {"TOKEN": "kept"}})).await;
    let Some(keeps) = pause_or_refusal(&sandbox).await else { return };
    sandbox.sh("mkdir -p /workspace; echo kept >/workspace/file; touch /tmp/file").await;
    sandbox.run_in("main", "A=kept").await.success();
    start_background_process(&sandbox).await;
    assert_eq!(sandbox.post("/pause", json!({})).await.ok()["state"], "paused");

    // Another replica has only the database to go by.
    let replica = gateway.replica();
    let sandbox = replica.attach(&json!(sandbox.id));
    assert_eq!(sandbox.post("/resume", json!({})).await.ok()["state"], "running");
    assert_eq!(sandbox.sh("cat /workspace/file; echo $TOKEN").await, "kept\nkept");
    let has_other_files = sandbox.run("test -e /tmp/file").await.exit_code == Some(0);
    assert_eq!(has_other_files, keeps >= Keeps::Files);
    assert_eq!(has_background_process(&sandbox).await, keeps == Keeps::Processes);
    let in_session = if keeps == Keeps::Processes { "kept" } else { "" };
    assert_eq!(sandbox.run_in("main", "echo $A").await.success(), in_session);
}

#[tokio::test]
async fn a_paused_sandbox_is_free_refuses_work_and_can_be_stopped() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let Some(_) = pause_or_refusal(&sandbox).await else { return };
    let cost = sandbox.post("/pause", json!({})).await.ok()["cost_usd"].take();
    assert!(cost.as_f64() > Some(0.0));

    sandbox.post("/exec", json!({"command": "true"})).await.problem(409, "sandbox_paused");
    tokio::time::sleep(Duration::from_millis(200)).await;
    let paused_again = sandbox.post("/pause", json!({})).await.ok();
    assert_eq!((&paused_again["state"], &paused_again["cost_usd"]), (&json!("paused"), &cost));

    let stopped = sandbox.stop().await;
    assert_eq!((&stopped["state"], &stopped["cost_usd"]), (&json!("stopped"), &cost));
    sandbox.post("/resume", json!({})).await.problem(409, "sandbox_stopped");
}
