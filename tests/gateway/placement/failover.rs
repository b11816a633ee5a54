use std::sync::LazyLock;

use futures::future::join_all;
use sandgate_harness::{
    oci::{self, Layer, TestImage},
    publish,
};

use super::{cluster::*, *};

/// A start of an image that both kinds of backend may run, as they may not `host`.
fn task(mut fields: Value) -> Value {
    static IMAGE: LazyLock<String> = LazyLock::new(|| {
        let archive = tempfile::NamedTempFile::new().unwrap();
        oci::write_archive(archive.path(), "task", &[TestImage::of([Layer::system()])]);
        publish(archive.path(), "task")
    });
    fields["image"] = IMAGE.as_str().into();
    fields
}

async fn in_front_of(cluster: &Cluster, spare: &str) -> Gateway {
    let backends = [cluster.backend(), local("spare", 1, spare)];
    with(&backends).config("[routing]\norder = ['cluster', 'spare']").start().await
}

async fn is_resting(gateway: &Gateway) -> bool {
    gateway.get("/v1/backends").await.ok()["backends"][0]["resting"].is_string()
}

#[tokio::test]
async fn a_start_moves_on_from_a_full_backend_and_pays_each_its_own_price() {
    let cluster = Cluster::start(FULL);
    let gateway = in_front_of(&cluster, "").await;
    let sandbox = gateway.sandbox_with(task(json!({"env": {"A": "kept"}}))).await;
    assert_eq!(sandbox.sh("echo $A").await, "kept");
    let stopped = sandbox.stop().await;
    assert_eq!(route(&stopped), "cluster chosen, cluster failed, spare chosen");
    assert!(stopped["route"][1]["detail"].as_str().unwrap().contains("exceeded quota"));

    let charges = sandbox.get("/receipt").await.ok()["charges"].as_array().unwrap().clone();
    let rates = Vec::from_iter(charges.iter().map(|it| json!([it["backend"], it["usd_per_hour"]])));
    assert_eq!(rates, [json!(["cluster", 25200.0]), json!(["spare", 3600.0])]);
    assert_eq!(charges[0]["to"], charges[1]["from"]);
    let report = gateway.get("/v1/usage/cost?group_by=backend").await.ok();
    for charge in &charges {
        let row = report["rows"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["backend"] == charge["backend"]);
        assert_eq!(row.unwrap()["cost_usd"], charge["cost_usd"]);
    }
    let sum: f64 = charges.iter().map(|charge| dollars(&charge["cost_usd"])).sum();
    assert!((sum - dollars(&stopped["cost_usd"])).abs() < 1e-9);
}

#[tokio::test]
async fn a_gateway_starts_while_a_backend_is_down_and_goes_back_to_it_afterwards() {
    let cluster = Cluster::start(DOWN);
    let gateway = in_front_of(&cluster, "").await;
    eventually("it rests", async || is_resting(&gateway).await).await;
    assert_eq!(
        route(&start(&gateway, task(json!({}))).await.ok()),
        "cluster resting, spare chosen"
    );
    assert_eq!(cluster.creates(), 0);

    let pinned = start(&gateway, task(json!({"backend": "cluster"}))).await;
    assert!(pinned.problem(424, "start_failed").contains("no upstream"));

    cluster.set(FULL);
    eventually("it is back", async || !is_resting(&gateway).await).await;
    assert_eq!(dry_run(&gateway, task(json!({}))).await.ok()["backend"], "cluster");
}

#[tokio::test]
async fn a_backend_that_answers_but_starts_nothing_is_rested() {
    let cluster = Cluster::start(FAILING);
    let gateway = in_front_of(&cluster, "").await;
    for reply in join_all((0..3).map(|_| start(&gateway, task(json!({}))))).await {
        assert_eq!(route(&reply.ok()), "cluster chosen, cluster failed, spare chosen");
    }
    eventually("a start passes it by", async || {
        route(&start(&gateway, task(json!({}))).await.ok()) == "cluster resting, spare chosen"
    })
    .await;
}

#[tokio::test]
async fn a_refusal_of_the_request_itself_is_not_taken_elsewhere() {
    let cluster = Cluster::start(422);
    let gateway = in_front_of(&cluster, "").await;
    start(&gateway, task(json!({}))).await.problem(424, "start_failed");
    assert_eq!((cluster.creates(), list(&gateway, "backend=spare").await.len()), (1, 0));
}

#[tokio::test]
async fn a_move_to_a_dearer_backend_needs_the_money_too() {
    let cluster = Cluster::start(FULL);
    let backends = [cluster.backend(), local("spare", 100, "")];
    let gateway = with(&backends).start().await;
    gateway.put("/v1/budgets/all", json!({"limit_usd": 10_000})).await.ok();
    assert!(
        start(&gateway, task(json!({}))).await.problem(402, "budget_exceeded").contains("$60000")
    );
    assert_eq!(list(&gateway, "").await[0]["end_reason"], "budget");
}

#[tokio::test]
async fn a_burst_stays_under_the_cap_while_one_backend_throttles() {
    let cluster = Cluster::start(THROTTLING);
    let gateway = in_front_of(&cluster, "max_sandboxes = 20").await;
    let replica = gateway.replica();
    let rollout = async |client: &Client| {
        let sandbox = client.sandbox_with(task(json!({}))).await;
        assert_eq!(sandbox.sh("echo ok").await, "ok");
        sandbox.stop().await;
    };
    join_all((0..200).map(|index| rollout(if index % 2 == 0 { &gateway } else { &replica }))).await;
    assert!(cluster.creates() > 0);
    assert_eq!(list(&gateway, "backend=spare&state=stopped").await.len(), 200);
    assert!(most_at_once(&gateway, "backend = 'spare'").await <= 20);
}
