//! From a start to an end, and what it cost.

use std::time::Duration;

use futures::future::join_all;
use reqwest::Method;
use sandgate_harness::{Gateway, Reply, image, json};

#[tokio::test]
async fn a_stopped_sandbox_keeps_its_record_and_refuses_work() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox_with(json!({"env": {"A": "1"}, "labels": {"run": "a"}})).await;
    assert_eq!(sandbox.sh("echo $A").await, "1");

    let stopped = sandbox.stop().await;
    assert_eq!(
        (&stopped["state"], &stopped["end_reason"]),
        (&json!("stopped"), &json!("requested"))
    );
    assert!(stopped["cost_usd"].as_f64().unwrap() > 0.0);
    sandbox.post("/exec", json!({"command": "true"})).await.problem(409, "sandbox_stopped");
    assert_eq!(sandbox.stop().await, stopped);
    assert_eq!(sandbox.status().await, stopped);

    let report = gateway.get("/v1/usage/cost?group_by=label:run").await.ok();
    assert_eq!(report["rows"][0]["label:run"], "a");
    assert_eq!(report["rows"][0]["cost_usd"], stopped["cost_usd"]);
}

#[tokio::test]
async fn reports_keep_nothing_alive_but_a_command_in_flight_does() {
    let gateway = Gateway::start().await;
    let watched = async {
        let sandbox = gateway.sandbox_with(json!({"idle_timeout_s": 1})).await;
        gateway.get("/v1/sandboxes").await.ok();
        gateway.get("/v1/usage/cost").await.ok();
        let ended = sandbox.ended().await;
        assert_eq!(ended["end_reason"], "idle");
        tokio::time::sleep(Duration::from_millis(50)).await;
        assert_eq!(sandbox.status().await["cost_usd"], ended["cost_usd"]);
    };
    let busy = async {
        let sandbox = gateway.sandbox_with(json!({"idle_timeout_s": 3})).await;
        assert_eq!(sandbox.sh("sleep 5; echo done").await, "done");
    };
    let bounded = async {
        let sandbox = gateway.sandbox_with(json!({"max_lifetime_s": 2})).await;
        let cut_short = sandbox.post("/exec", json!({"command": "sleep 600"})).await;
        assert!(cut_short.problem(409, "sandbox_stopped").contains("lifetime"));
    };
    tokio::join!(watched, busy, bounded);
}

#[tokio::test]
async fn one_idempotency_key_makes_one_sandbox() {
    let gateway = Gateway::start().await;
    let start = |image: String| {
        let request = gateway.request(Method::POST, "/v1/sandboxes").header("Idempotency-Key", "k");
        Reply::to(request.json(&json!({"image": image})))
    };
    let replies = join_all((0..10).map(|_| start(image()))).await;
    assert!(replies.iter().all(|reply| reply.ok()["id"] == replies[0].ok()["id"]));
    start("another".into()).await.problem(409, "conflict");
    assert_eq!(gateway.count("SELECT COUNT(*) FROM cost_intervals").await, 1);
}

#[tokio::test]
async fn sessions_outlive_the_gateway() {
    let mut gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    sandbox.run_in("main", "A=kept").await.success();
    gateway.restart();
    let sandbox = sandgate_harness::Client::new(&gateway.url).attach(&json!(sandbox.id));
    assert_eq!(sandbox.run_in("main", "echo $A").await.success(), "kept");
}

#[tokio::test]
async fn a_group_starts_and_stops_as_one() {
    let gateway = Gateway::start().await;
    let bystander = gateway.sandbox().await;
    let group = json!({"count": 3, "sandbox": {"image": image(), "labels": {"group": "a=b"}}});
    let started = gateway.post("/v1/sandbox-groups", group).await.ok();
    assert_eq!(gateway.attach(&started["sandboxes"][2]["id"]).sh("echo ok").await, "ok");

    gateway.delete("/v1/sandboxes").await.problem(422, "invalid_request");
    let stopped = gateway.delete("/v1/sandboxes?label=group%3Da%3Db").await.ok();
    assert_eq!(stopped["sandboxes"].as_array().unwrap().len(), 3);
    let running = gateway.get("/v1/sandboxes?state=running").await.ok();
    assert_eq!(running["sandboxes"].as_array().unwrap().len(), 1);
    assert_eq!(running["sandboxes"][0]["id"], bystander.id);
}
