//! `kill -9` between a change on the backend and its record.

use std::time::Duration;

use futures::future::join_all;
use reqwest::Method;
use sandgate_harness::{Gateway, Sandbox, Value, eventually, json};

use crate::{OPEN_INTERVALS, machine_count, machines, on_local};

/// Makes a call, kills the gateway just as it tries to write a row like `row`, and starts it again.
async fn crash_at(gateway: &mut Gateway, row: &str, method: Method, path: &str, body: Value) {
    // A sequence counts although its transaction fails.
    let trap = format!("CASE WHEN {row} THEN nextval('sprung') < 0 ELSE true END");
    let set = format!("ALTER TABLE sandboxes ADD CONSTRAINT trap CHECK ({trap}) NOT VALID");
    gateway.execute(&format!("CREATE SEQUENCE sprung; {set}")).await;
    tokio::spawn(gateway.request(method, path).json(&body).send());
    let sprung = "SELECT COUNT(*) FROM sprung WHERE is_called";
    eventually("it tried", async || gateway.count(sprung).await == 1).await;
    gateway.kill();
    gateway.execute("ALTER TABLE sandboxes DROP CONSTRAINT trap").await;
    gateway.restart();
}

async fn becomes(sandbox: &Sandbox, state: &str) {
    eventually(&format!("it is {state}"), async || sandbox.status().await["state"] == state).await;
}

#[tokio::test]
async fn a_start_that_was_not_recorded_is_removed_and_costed() {
    let mut gateway = on_local().start().await;
    let start = json!({"image": "host"});
    crash_at(&mut gateway, "state = 'running'", Method::POST, "/v1/sandboxes", start).await;
    assert_eq!(machine_count(&gateway), 1);

    eventually("its machine is gone", async || machine_count(&gateway) == 0).await;
    let sandbox = &gateway.get("/v1/sandboxes").await.ok()["sandboxes"][0];
    assert_eq!(sandbox["end_reason"], "start_failed");
    assert!(sandbox["cost_usd"].as_f64() > Some(0.0));
    assert_eq!(gateway.count(OPEN_INTERVALS).await, 0);
}

#[tokio::test]
async fn a_pause_that_was_not_recorded_is_noticed_without_a_call_and_stops_the_cost() {
    let mut gateway = on_local().start().await;
    let sandbox = gateway.sandbox_with(json!({"idle_timeout_s": 20})).await;
    crash_at(&mut gateway, "state = 'paused'", Method::POST, &sandbox.path("/pause"), json!({}))
        .await;

    becomes(&sandbox, "paused").await;
    assert_eq!(gateway.count(OPEN_INTERVALS).await, 0);
    sandbox.post("/resume", json!({})).await.ok();
    assert_eq!(sandbox.sh("echo ok").await, "ok");
}

#[tokio::test]
async fn a_resume_that_was_not_recorded_loses_nothing() {
    let mut gateway = on_local().start().await;
    let sandbox = gateway.sandbox().await;
    sandbox.run_in("main", "A=kept").await.success();
    sandbox.post("/pause", json!({})).await.ok();
    crash_at(&mut gateway, "state = 'running'", Method::POST, &sandbox.path("/resume"), json!({}))
        .await;

    becomes(&sandbox, "paused").await;
    assert_eq!(gateway.count(OPEN_INTERVALS).await, 0);
    sandbox.post("/resume", json!({})).await.ok();
    assert_eq!(sandbox.run_in("main", "echo $A").await.success(), "kept");
}

#[tokio::test]
async fn a_fork_that_was_not_recorded_leaves_only_the_original() {
    let mut gateway = on_local().start().await;
    let original = gateway.sandbox().await;
    let copy = format!("state = 'running' AND id <> '{}'", original.id);
    crash_at(&mut gateway, &copy, Method::POST, &original.path("/fork"), json!({"count": 2})).await;

    eventually("only the original is left", async || {
        machine_count(&gateway) == 1 && gateway.count(OPEN_INTERVALS).await == 1
    })
    .await;
    assert_eq!(original.sh("echo ok").await, "ok");

    let snapshots = "SELECT COUNT(*) FROM snapshots";
    assert_eq!(gateway.get("/v1/snapshots").await.ok()["snapshots"], json!([]));
    assert_eq!(gateway.count(snapshots).await, 1);
    // As a quarter of an hour later.
    gateway.execute("UPDATE snapshots SET expires_at = expires_at - 900000").await;
    eventually("its snapshot is gone", async || gateway.count(snapshots).await == 0).await;
}

#[tokio::test]
async fn a_stop_takes_effect_wholly_or_not_at_all() {
    let crash = async |(row, state)| {
        let mut gateway = on_local().start().await;
        let sandbox = gateway.sandbox().await;
        crash_at(&mut gateway, row, Method::DELETE, &sandbox.path(""), json!({})).await;
        assert_eq!(sandbox.status().await["state"], state);
        let running = usize::from(state == "running");
        assert_eq!(machine_count(&gateway), running);
        assert_eq!(gateway.count(OPEN_INTERVALS).await, running as i64);
    };
    join_all([("state = 'stopped'", "running"), ("check_at IS NULL", "stopped")].map(crash)).await;
}

#[tokio::test]
async fn a_machine_without_a_row_is_swept() {
    let mut gateway = on_local().start().await;
    let (orphan, known) = (gateway.sandbox().await, gateway.sandbox().await);
    gateway.kill();
    // As after the database was restored from a backup.
    let forget =
        "DELETE FROM cost_intervals WHERE sandbox_id = 'ID'; DELETE FROM sandboxes WHERE id = 'ID'";
    gateway.execute(&forget.replace("ID", &orphan.id)).await;
    gateway.restart();
    eventually("it is gone", async || !machines(&gateway).join(&orphan.id).exists()).await;
    assert_eq!(known.sh("echo ok").await, "ok");
}

#[tokio::test]
async fn with_no_gateway_an_idle_sandbox_ends_and_its_cost_stops_then() {
    let mut gateway = on_local().config("[sandboxes]\ngrace_s = 1").start().await;
    let sandbox = gateway.sandbox_with(json!({"idle_timeout_s": 5})).await;
    gateway.kill();
    // The keeper adds the agent's exit status to its process id.
    let init = machines(&gateway).join(&sandbox.id).join("init");
    let has_ended = || std::fs::read_to_string(&init).unwrap().split_whitespace().count() > 1;
    eventually("it ended by itself", async || has_ended()).await;
    let seen_to_end = jiff::Timestamp::now();
    tokio::time::sleep(Duration::from_secs(2)).await;

    gateway.restart();
    let ended = sandbox.ended().await;
    assert_eq!(ended["end_reason"], "idle");
    assert!(ended["ended_at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap() <= seen_to_end);
}
