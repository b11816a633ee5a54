//! Upgrades from a released executable to this one. `tools/test-upgrade` runs it.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::env;

use reqwest::Method;
use sandgate_harness::{Builder, Client, Gateway, Reply, Value, executable, json};

fn released() -> Builder {
    let needed = ["SANDGATE_TEST_RELEASED_BIN", "SANDGATE_TEST_POSTGRES"];
    let [path, _] = needed.map(|name| env::var_os(name).expect("run this with tools/test-upgrade"));
    Gateway::builder().backends("[backends.local]\nkind = 'local'").executable(path)
}

async fn rock(client: &Client, route: &str, body: Value) -> Value {
    let mut reply = client.post(&format!("/apis/envs/sandbox/v1/{route}"), body).await.ok();
    assert_eq!(reply["status"], "Success", "{reply}");
    reply["result"].take()
}

async fn idempotent_start(client: &Client) -> Value {
    let request = client.request(Method::POST, "/v1/sandboxes").header("Idempotency-Key", "once");
    Reply::to(request.json(&json!({"image": "host", "env": {"A": "1"}}))).await.ok()["id"].take()
}

/// Whether `new` has all that `old` has. A new version may add fields to objects.
fn includes(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => {
            old.iter().all(|(name, value)| includes(&new[name], value))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| includes(new, old))
        }
        _ => new == old,
    }
}

async fn everything_survives_an_upgrade(released: Builder) {
    let mut gateway = released.start().await;
    let client = gateway.with_key(&gateway.key(&["operator", "--admin"]).await);
    client.put("/v1/budgets/team", json!({"limit_usd": 100, "experiment": "resting"})).await.ok();
    client
        .build_template("task", json!([{"type": "RUN", "args": ["echo built >/tmp/file"]}]))
        .await;
    let started_once = idempotent_start(&client).await;

    let running = client.sandbox_with(json!({"env": {"TOKEN": "kept"}})).await;
    running.run_in("main", "A=kept; echo saved >/file").await.success();
    let snapshot = running.post("/snapshots", json!({})).await.ok()["id"].take();

    let paused = client.sandbox_with(json!({"experiment": "resting"})).await;
    paused.run_in("main", "A=paused").await.success();
    paused.post("/pause", json!({})).await.ok();

    let started =
        rock(&client, "start", json!({"image": "host", "auto_delete_seconds": 3600})).await;
    let stopped = client.attach(&started["sandbox_id"]);
    stopped.sh("echo stopped >/file").await;
    rock(&client, "stop", json!({"sandbox_id": stopped.id})).await;

    // The costs of running sandboxes keep growing, so these reports leave them out.
    let mut reports = Vec::new();
    for (route, part) in [
        ("/v1/usage/cost?experiment=resting", "/rows"),
        ("/v1/usage/latency?group_by=backend,operation", "/rows"),
        ("/v1/budgets/team", ""),
        ("/v1/snapshots", "/snapshots"),
        (&paused.path("/receipt"), ""),
        (&stopped.path("/receipt"), ""),
    ] {
        let figures = client.get(route).await.ok().pointer(part).unwrap().clone();
        assert_ne!(figures, json!([]), "{route}");
        reports.push((route.to_owned(), part, figures));
    }

    gateway.restart_with(|builder| builder.executable(executable()));

    for (route, part, old) in reports {
        let new = client.get(&route).await.ok();
        assert!(includes(new.pointer(part).unwrap(), &old), "{route} was {old} and is {new}");
    }
    assert_eq!(gateway.get("/v1/sandboxes").await.status, 401);
    assert_eq!(idempotent_start(&client).await, started_once);

    assert_eq!(running.run_in("main", "echo $A $TOKEN").await.success(), "kept kept");
    let [fork] = running.fork().await;
    assert_eq!(fork.sh("echo $TOKEN; cat /file").await, "kept\nsaved");

    paused.post("/resume", json!({})).await.ok();
    assert_eq!(paused.run_in("main", "echo $A").await.success(), "paused");
    rock(&client, "restart", json!({"sandbox_id": stopped.id})).await;
    assert_eq!(stopped.sh("cat /file").await, "stopped");

    let from_snapshot = client.sandbox_with(json!({"snapshot": snapshot})).await;
    assert_eq!(from_snapshot.sh("cat /file").await, "saved");
    let from_template = client.post("/v2/sandboxes", json!({"templateID": "task"})).await.ok();
    assert_eq!(client.attach(&from_template["sandboxID"]).sh("cat /tmp/file").await, "built");

    assert_eq!(
        client.images().await,
        [format!("snapshot {}", snapshot.as_str().unwrap()), "template task:default".into()]
    );

    let too_costly = json!({"image": "host", "experiment": "resting"});
    client.put("/v1/budgets/team", json!({"limit_usd": 1e-6, "experiment": "resting"})).await.ok();
    client.post("/v1/sandboxes", too_costly).await.problem(402, "budget_exceeded");
}

#[tokio::test]
async fn everything_survives_an_upgrade_on_sqlite() {
    everything_survives_an_upgrade(released().sqlite()).await;
}

#[tokio::test]
async fn everything_survives_an_upgrade_on_postgres() {
    everything_survives_an_upgrade(released()).await;
}

#[tokio::test]
async fn both_versions_serve_each_others_sandboxes_during_a_rolling_upgrade() {
    let old = released().start().await;
    let new = old.replica_with(|builder| builder.executable(executable()));

    for (starter, other) in [(&old, &old), (&old, &new), (&new, &old), (&new, &new)] {
        let at_starter = starter.sandbox_with(json!({"env": {"TOKEN": "kept"}})).await;
        let at_other = other.attach(&json!(at_starter.id));
        at_starter.run_in("main", "A=kept").await.success();
        for (pauses, resumes) in [(&at_other, &at_starter), (&at_starter, &at_other)] {
            assert_eq!(pauses.post("/pause", json!({})).await.ok()["state"], "paused");
            let listed = resumes.client.get("/v1/sandboxes?state=paused").await.ok();
            assert_eq!(listed["sandboxes"][0]["id"], resumes.id);
            assert_eq!(resumes.post("/resume", json!({})).await.ok()["state"], "running");
            assert_eq!(resumes.run_in("main", "echo $A $TOKEN").await.success(), "kept kept");
        }
        assert_eq!(at_other.stop().await["state"], "stopped");
        assert_eq!(at_starter.ended().await["end_reason"], "requested");
        assert!(starter.local_machines().is_empty());
    }
}
