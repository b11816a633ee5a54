use futures::future::join_all;
use reqwest::Method;

use super::*;

fn one_place() -> Builder {
    with(&[local("small", 1, "max_sandboxes = 1")])
}

#[tokio::test]
async fn a_queued_start_costs_nothing_and_runs_when_room_frees_on_another_replica() {
    let gateway = one_place().start().await;
    let replica = gateway.replica();
    let first = replica.sandbox_with(asking(json!({}))).await;
    let (second, reply) = enqueue(&gateway, json!({"env": {"A": "1"}})).await;
    let waiting = second.status().await;
    assert_eq!((&waiting["cost_usd"], &waiting["billed_s"]), (&json!(0.0), &json!(0.0)));
    assert_eq!(waiting["detail"], "there is no room on `small`");

    let elsewhere = replica.attach(&waiting["id"]);
    let (said, ended) = tokio::join!(elsewhere.sh("echo $A"), first.stop());
    assert_eq!((said.as_str(), &reply.await.unwrap().ok()["state"]), ("1", &json!("running")));
    let time = |at: &Value| at.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let billed_from = time(&second.get("/receipt").await.ok()["charges"][0]["from"]);
    assert!(billed_from >= time(&ended["ended_at"]));
}

#[tokio::test]
async fn keys_take_turns_however_much_one_has_queued() {
    let gateway = one_place().start().await;
    let (red, sky) = (gateway.key(&["red"]).await, gateway.key(&["sky"]).await);
    let admin = gateway.with_key(&gateway.key(&["admin", "--admin"]).await);
    let replica = gateway.replica();
    let (red, sky) = (gateway.with_key(&red), replica.with_key(&sky));
    let mut running = start(&red, json!({})).await.ok();
    for (client, name) in [(&red, "a1"), (&red, "a2"), (&red, "a3"), (&sky, "b1"), (&sky, "b2")] {
        enqueue(client, json!({"user": name})).await;
    }
    for next in ["b1", "a1", "b2", "a2", "a3"] {
        admin.attach(&running["id"]).stop().await;
        eventually("one runs", async || !list(&admin, "state=running").await.is_empty()).await;
        running = list(&admin, "state=running").await.remove(0);
        assert_eq!(running["user"], next);
    }
}

#[tokio::test]
async fn a_keys_cap_holds_across_replicas_and_backends_and_binds_no_other_key() {
    let backends = [local("a", 1, ""), local("b", 1, "")];
    let gateway = with(&backends).config("[keys.red]\nmax_sandboxes = 2").start().await;
    let (red, sky) = (gateway.key(&["red"]).await, gateway.key(&["sky"]).await);
    let replica = gateway.replica();
    let rollout = async |client: Client, backend| {
        client.sandbox_with(asking(json!({"backend": backend}))).await.stop().await
    };
    let ways = [(&gateway, "a"), (&replica, "b")].repeat(6);
    join_all(ways.into_iter().map(|(way, backend)| rollout(way.with_key(&red), backend))).await;
    assert_eq!(most_at_once(&gateway, "owner = 'red'").await, 2);

    let three = json!({"count": 3, "sandbox": {"image": "host"}});
    gateway.with_key(&sky).post("/v1/sandbox-groups", three.clone()).await.ok();
    let never = gateway.with_key(&red).post("/v1/sandbox-groups", three).await;
    assert!(never.problem(422, "invalid_request").contains("allows 2 at once"));
}

#[tokio::test]
async fn a_full_queue_refuses_new_starts_but_not_a_repeat() {
    let gateway = one_place().config("[keys.'*']\nmax_queued = 1").start().await;
    let send = || {
        let request = gateway.request(Method::POST, "/v1/sandboxes").json(&asking(json!({})));
        Reply::to(request.header("Idempotency-Key", "once"))
    };
    let first = send().await.ok();
    let (_, reply) = enqueue(&gateway, json!({})).await;
    let refused = start(&gateway, json!({})).await;
    refused.problem(429, "queue_full");
    assert_eq!(refused.json()["retryable"], true);
    assert_eq!(send().await.ok()["id"], first["id"]);
    gateway.attach(&first["id"]).stop().await;
    reply.await.unwrap().ok();
}

#[tokio::test]
async fn a_queued_start_can_be_stopped_from_any_replica() {
    let gateway = one_place().start().await;
    let replica = gateway.replica();
    start(&gateway, json!({})).await.ok();
    for stopper in [&gateway, &replica] {
        let (queued, reply) = enqueue(&gateway, json!({})).await;
        assert_eq!(stopper.attach(&json!(queued.id)).stop().await["cost_usd"], 0.0);
        reply.await.unwrap().problem(409, "sandbox_stopped");
    }
}

#[tokio::test]
async fn the_queue_moves_on_past_the_starts_of_a_replica_that_died() {
    let gateway = one_place().start().await;
    let mut replica = gateway.replica();
    let first = gateway.sandbox_with(asking(json!({}))).await;
    let (lost, unanswered) = enqueue(&replica, json!({})).await;
    let (_, reply) = enqueue(&gateway, json!({})).await;
    unanswered.abort();
    replica.kill();
    first.stop().await;
    reply.await.unwrap().ok();
    let lost = gateway.attach(&json!(lost.id)).status().await;
    assert_eq!((&lost["end_reason"], &lost["cost_usd"]), (&json!("start_failed"), &json!(0.0)));
}

#[tokio::test]
async fn a_paused_sandbox_frees_its_place_and_queues_to_get_it_back() {
    let gateway = one_place().start().await;
    let first = gateway.sandbox_with(asking(json!({}))).await;
    first.sh("echo kept > /tmp/file").await;
    first.post("/pause", json!({})).await.ok();
    let second = gateway.sandbox_with(asking(json!({}))).await;
    let make_room = async {
        eventually("it is queued", async || first.status().await["state"] == "queued").await;
        second.stop().await
    };
    tokio::join!(first.post("/resume", json!({})), make_room).0.ok();
    assert_eq!(first.sh("cat /tmp/file").await, "kept");
}

#[tokio::test]
async fn a_resume_that_gets_no_place_stays_paused() {
    let gateway = one_place().config("[sandboxes]\nstartup_timeout_s = 0.5").start().await;
    let patient = asking(json!({"startup_timeout_s": 300}));
    let first = gateway.sandbox_with(patient.clone()).await;
    let paused = first.post("/pause", json!({})).await.ok();
    gateway.sandbox_with(patient).await;
    assert!(
        first.post("/resume", json!({})).await.problem(409, "sandbox_paused").contains("no room")
    );
    assert_eq!(first.status().await["cost_usd"], paused["cost_usd"]);
}
