//! Gateways that share a database, and each run local sandboxes in a data folder of their own.

use std::{net::TcpListener, time::Duration};

use futures::future::join_all;
use reqwest::Method;
use rustix::process::Signal;
use sandgate_harness::{Gateway, Sandbox, eventually, eventually_within, json};
use tokio::time::{Instant, sleep_until};

use crate::{OPEN_INTERVALS, on_local};

const MINUTE: Duration = Duration::from_secs(60);

fn through(gateway: &Gateway, sandbox: &Sandbox) -> Sandbox {
    gateway.attach(&json!(sandbox.id))
}

#[tokio::test]
async fn a_dead_nodes_sandboxes_end_and_free_their_capacity_except_paused_ones() {
    let mut node = on_local().config("max_sandboxes = 3").start().await;
    let survivor = node.another_node();
    let paused = node.sandbox().await;
    paused.sh("echo kept >/file").await;
    paused.post("/pause", json!({})).await.ok();
    let running = node.sandbox().await;
    let silent_registry = TcpListener::bind("127.0.0.1:0").unwrap();
    let start = json!({"image": format!("{}/image:1", silent_registry.local_addr().unwrap())});
    for _ in 0..2 {
        tokio::spawn(node.request(Method::POST, "/v1/sandboxes").json(&start).send());
    }
    let starting = async || {
        let list = survivor.get("/v1/sandboxes?state=starting").await.ok();
        Vec::from_iter(list["sandboxes"].as_array().unwrap().iter().map(|it| it["id"].clone()))
    };
    eventually("both starts are under way", async || starting().await.len() == 2).await;
    let starts = starting().await;

    node.kill();
    let nothing_is_billed = async || survivor.count(OPEN_INTERVALS).await == 0;
    eventually_within(MINUTE, "no cost interval is open", nothing_is_billed).await;
    let outcome = async |sandbox: Sandbox| {
        let status = sandbox.status().await;
        json!([status["state"], status["end_reason"]])
    };
    for id in &starts {
        assert_eq!(outcome(survivor.attach(id)).await, json!(["failed", "start_failed"]));
    }
    assert_eq!(outcome(through(&survivor, &running)).await, json!(["failed", "backend_lost"]));
    let start = || survivor.sandbox_with(json!({"startup_timeout_s": 30}));
    let up_to_the_cap = join_all([start(), start(), start()]).await;
    assert_eq!(outcome(through(&survivor, &paused)).await, json!(["paused", null]));
    join_all(up_to_the_cap.iter().map(Sandbox::stop)).await;

    node.restart();
    let only_paused = async || node.local_machines() == [paused.id.clone()];
    eventually("only the paused sandbox has a machine", only_paused).await;
    paused.post("/resume", json!({})).await.ok();
    assert_eq!(paused.sh("cat /file").await, "kept");
}

#[tokio::test]
async fn any_node_stops_a_sandbox_whether_its_own_node_is_alive_or_dead() {
    let mut node = on_local().start().await;
    let other = node.another_node();
    let (first, second) = (node.sandbox().await, node.sandbox().await);
    let stop_through_other = async |sandbox| {
        let sandbox = through(&other, sandbox);
        for (route, body) in [("/exec", json!({"command": "true"})), ("/pause", json!({}))] {
            let refusal = sandbox.post(route, body).await;
            assert_eq!(refusal.status, 421, "{refusal:?}");
        }
        let reply = other.delete(&sandbox.path("")).await;
        assert_eq!((reply.status, &reply.json()["state"]), (200, &json!("stopped")), "{reply:?}");
    };

    stop_through_other(&first).await;
    assert_eq!(other.count(OPEN_INTERVALS).await, 1);
    let is_removed = async || node.local_machines() == [second.id.clone()];
    eventually_within(Duration::from_secs(15), "its own node removed the machine", is_removed)
        .await;

    node.kill();
    stop_through_other(&second).await;
    assert_eq!(other.count(OPEN_INTERVALS).await, 0);
    node.restart();
    eventually("the machine is gone", async || node.local_machines().is_empty()).await;
}

#[tokio::test]
async fn a_node_that_shut_down_cleanly_keeps_its_sandboxes_for_longer_than_a_killed_one() {
    let survivor = on_local().start().await;
    let (mut shut_down, mut killed) = (survivor.another_node(), survivor.another_node());
    let (kept, lost) = (shut_down.sandbox().await, killed.sandbox().await);
    kept.run_in("main", "A=kept").await.success();

    shut_down.signal(Signal::TERM);
    assert!(shut_down.wait().success());
    killed.kill();
    let a_minute_later = Instant::now() + MINUTE;
    // The killed node shows that the survivor does look for missing nodes during this minute.
    assert_eq!(through(&survivor, &lost).ended().await["end_reason"], "backend_lost");
    sleep_until(a_minute_later).await;
    assert_eq!(through(&survivor, &kept).status().await["state"], "running");

    shut_down.restart();
    assert_eq!(kept.run_in("main", "echo $A").await.success(), "kept");
}
