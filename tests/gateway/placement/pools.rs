use std::{collections::BTreeSet, fs};

use futures::future::join_all;
use reqwest::Method;

use super::*;

const WARM: &str = "key=(pool)&state=running";

fn unsized_pool_of(size: u32) -> String {
    format!("[[pools]]\nname = 'warm'\nbackend = 'own'\nimage = 'host'\nsize = {size}")
}

fn pool_of(size: u32) -> String {
    format!("{}\ncpus = 1\nmemory = '2G'", unsized_pool_of(size))
}

async fn filled(client: &Client, size: usize) -> Vec<Value> {
    eventually("the pool is full", async || list(client, WARM).await.len() == size).await;
    list(client, WARM).await
}

async fn warm(size: u32, settings: &str) -> Gateway {
    let gateway = with(&[local("own", 1, settings)]).pools(&pool_of(size)).start().await;
    filled(&gateway, size as usize).await;
    gateway
}

#[tokio::test]
async fn a_taken_sandbox_is_its_owners_alone_and_its_idle_time_is_the_pools() {
    let gateway = warm(1, "").await;
    let admin = gateway.with_key(&gateway.key(&["admin", "--admin"]).await);
    let red = gateway.with_key(&gateway.key(&["red"]).await);
    let pooled = admin.attach(&filled(&admin, 1).await[0]["id"]);
    pooled.post("/exec", json!({"command": "true"})).await.problem(409, "conflict");
    assert!(list(&admin, "").await.is_empty() && list(&red, WARM).await.is_empty());

    let fields =
        json!({"env": {"A": "mine"}, "labels": {"run": "7"}, "experiment": "e", "disk": "50G"});
    let sandbox = red.sandbox_with(asking(fields)).await;
    assert_eq!(sandbox.sh("echo $A").await, "mine");
    assert_eq!(sandbox.run_in("main", "echo $A").await.success(), "mine");
    assert_eq!(list(&red, "label=run%3D7").await[0]["labels"], json!({"run": "7"}));
    let (taken, idle) = (sandbox.stop().await, pooled.status().await);
    assert_eq!((route(&taken).as_str(), &taken["key"]), ("own pooled", &json!("red")));
    assert_eq!(sandbox.get("/receipt").await.ok()["charges"][0]["from"], idle["ended_at"]);

    filled(&admin, 1).await;
    let report = admin.get("/v1/usage/cost?group_by=experiment").await.ok();
    let cost = |name: &str| {
        let row = report["rows"].as_array().unwrap().iter().find(|row| row["experiment"] == name);
        dollars(&row.unwrap()["cost_usd"])
    };
    assert_eq!(cost("e"), dollars(&taken["cost_usd"]));
    assert!(cost("pool:warm") > dollars(&idle["cost_usd"]));
}

#[tokio::test]
async fn racing_replicas_never_get_the_same_machine_nor_overfill_the_pool() {
    let gateway = warm(4, "").await;
    let replica = gateway.replica();
    let first_user = async |client: &Gateway| {
        let sandbox = client.sandbox_with(asking(json!({}))).await;
        // Fails for whoever comes second.
        sandbox.sh("mkdir /tmp/taken").await;
        sandbox.status().await
    };
    let started = join_all([&gateway, &replica].repeat(8).into_iter().map(first_user)).await;
    assert_eq!(BTreeSet::from_iter(started.iter().map(|it| it["id"].to_string())).len(), 16);
    let pooled = started.iter().filter(|it| route(it) == "own pooled").count();
    assert!(pooled >= 4);
    filled(&gateway, 4).await;
    assert_eq!(list(&gateway, "key=(pool)").await.len(), 4 + pooled);
}

#[tokio::test]
async fn a_start_that_differs_gets_a_new_machine() {
    let gateway = warm(1, "").await;
    for fields in [
        json!({"cpus": 2}),
        json!({"memory": "1G"}),
        json!({"network": false}),
        json!({"image": "other"}),
        json!({"pull": "always"}),
        json!({"registry_login": {"username": "red", "password": "secret"}}),
    ] {
        assert_eq!(route(&dry_run(&gateway, fields.clone()).await.ok()), "own chosen", "{fields}");
    }
    let missed = dry_run(&gateway, json!({"cpus": 2})).await.ok()["route"][0]["detail"].to_string();
    assert!(missed.contains("its pool of this image differs"), "{missed}");
    assert_eq!(route(&dry_run(&gateway, json!({"idle_timeout_s": 5})).await.ok()), "own pooled");
    assert_eq!(list(&gateway, "key=(pool)").await.len(), 1);
}

#[tokio::test]
async fn a_start_with_an_id_of_its_own_keeps_its_machine_through_a_restart_and_a_pause() {
    let mut gateway = warm(1, "").await;
    let send = |client: &Client| {
        let request = client.request(Method::POST, "/v1/sandboxes").json(&asking(json!({})));
        Reply::to(request.header("Idempotency-Key", "once"))
    };
    let started = send(&gateway).await.ok();
    assert_eq!(route(&started), "own pooled");
    let sandbox = gateway.attach(&started["id"]);
    sandbox.sh("echo kept > /tmp/file").await;

    gateway.restart();
    let pooled = filled(&gateway, 1).await;
    assert_eq!(send(&gateway).await.ok()["id"], started["id"]);
    assert_eq!(list(&gateway, WARM).await[0]["id"], pooled[0]["id"]);
    sandbox.post("/pause", json!({})).await.ok();
    sandbox.post("/resume", json!({})).await.ok();
    assert_eq!(sandbox.sh("cat /tmp/file").await, "kept");
}

#[tokio::test]
async fn a_claim_needs_the_money_and_gets_the_callers_limits() {
    let gateway = warm(1, "").await;
    gateway.put("/v1/budgets/e", json!({"limit_usd": 100, "experiment": "e"})).await.ok();
    start(&gateway, json!({"experiment": "e"})).await.problem(402, "budget_exceeded");
    assert_eq!(list(&gateway, "key=(pool)&state=stopped").await.len(), 0);
    let brief = gateway.sandbox_with(asking(json!({"experiment": "e", "idle_timeout_s": 1}))).await;
    let ended = brief.ended().await;
    assert_eq!((route(&ended).as_str(), &ended["end_reason"]), ("own pooled", &json!("idle")));
}

#[tokio::test]
async fn a_pool_gives_up_its_room_to_a_queued_start() {
    let gateway = warm(2, "max_sandboxes = 2").await;
    let other = gateway.sandbox_with(asking(json!({"cpus": 2}))).await;
    assert_eq!(list(&gateway, WARM).await.len(), 1);
    other.stop().await;
    filled(&gateway, 2).await;
    assert_eq!(most_at_once(&gateway, "TRUE").await, 2);
}

#[tokio::test]
async fn a_pool_follows_its_configuration() {
    let mut gateway = warm(3, "").await;
    gateway.restart_with(|builder| builder.pools(&pool_of(1)));
    let before = gateway.attach(&filled(&gateway, 1).await[0]["id"]);
    gateway.restart_with(|builder| builder.backends(&local("own", 1, "max_processes = 100")));
    assert_eq!(before.ended().await["detail"], "its pool no longer needs it");
    filled(&gateway, 1).await;
}

#[tokio::test]
async fn a_pooled_machine_that_does_not_answer_is_replaced_within_the_start() {
    let mut gateway = warm(1, "").await;
    // Cut off behind the gateway's back, as when a node goes away: the backend still says that it runs.
    gateway.kill();
    let only_entry = |folder| fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
    let machine = only_entry(only_entry(gateway.data_dir().join("local/sandboxes")));
    fs::remove_file(machine.join("agent.sock")).unwrap();
    gateway.restart();

    let sandbox = gateway.sandbox_with(asking(json!({"env": {"A": "1"}}))).await;
    assert_eq!(sandbox.sh("echo $A").await, "1");
    assert_eq!(route(&sandbox.status().await), "own pooled, own failed, own chosen");
}

#[tokio::test]
async fn a_pool_that_names_no_size_serves_rocks_starts_and_the_others_each_at_its_own() {
    let mut gateway = with(&[local("own", 1, "")]).pools(&unsized_pool_of(2)).start().await;
    let holds = async |client: &Client, wanted: [f64; 2]| {
        eventually(&format!("the pool holds machines of {wanted:?} CPUs"), async || {
            let mut cpus =
                Vec::from_iter(list(client, WARM).await.iter().map(|it| dollars(&it["cpus"])));
            cpus.sort_by(f64::total_cmp);
            cpus == wanted
        })
        .await;
    };
    holds(&gateway, [1.0, 2.0]).await;

    let as_the_sdk = json!({"image": "host", "cpus": 2, "memory": "8g", "disk": "50G"});
    let started = gateway.post("/apis/envs/sandbox/v1/start_async", as_the_sdk).await.ok();
    let taken = gateway.attach(&started["result"]["sandbox_id"]).status().await;
    assert_eq!((route(&taken).as_str(), &taken["usd_per_hour"]), ("own pooled", &json!(7200.0)));
    holds(&gateway, [2.0, 2.0]).await;

    // The next gateway knows of the demand, and a dry run is none.
    gateway.restart();
    dry_run(&gateway, json!({})).await.ok();
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert_eq!(route(&start(&gateway, json!({})).await.ok()), "own chosen");
    holds(&gateway, [1.0, 2.0]).await;
    let taken = start(&gateway, json!({})).await.ok();
    assert_eq!((route(&taken).as_str(), &taken["usd_per_hour"]), ("own pooled", &json!(3600.0)));
    holds(&gateway, [1.0, 2.0]).await;
    assert_eq!(most_at_once(&gateway, "owner = '(pool)'").await, 2);
}
