use futures::future::join_all;

use super::*;

/// A default sandbox then reserves $600.
fn dollar_a_second() -> Builder {
    with(&[local("own", 1, "")])
}

async fn set(client: &Client, limit_usd: f64) -> Value {
    client.put("/v1/budgets/team", json!({"limit_usd": limit_usd})).await.ok()
}

#[tokio::test]
async fn of_twenty_racing_starts_three_are_admitted_and_stop_when_the_money_is_spent() {
    let gateway = dollar_a_second().start().await;
    let mut replica = gateway.replica();
    set(&gateway, 2390.0).await;
    let ways = [&gateway, &replica].repeat(10);
    let replies = join_all(ways.into_iter().map(|way| start(way, json!({})))).await;
    let (admitted, refused): (Vec<_>, Vec<_>) =
        replies.iter().partition(|reply| reply.status == 201);
    assert_eq!(admitted.len(), 3);
    for refusal in refused {
        let cause = refusal.problem(402, "budget_exceeded");
        assert!(cause.contains("`team` of $2390") && cause.contains("needs $600"), "{cause}");
    }
    assert_eq!(list(&gateway, "").await.len(), 3);

    replica.restart_with(|builder| builder.backends(&local("own", 50, "")));
    let standing = replica.get("/v1/budgets/team").await.ok();
    let parts = ["spent_usd", "reserved_usd", "left_usd"].map(|part| dollars(&standing[part]));
    assert!(parts[1] > 1500.0 && (parts.iter().sum::<f64>() - 2390.0).abs() < 1e-6, "{standing}");

    let limit = dollars(&set(&gateway, 2390.0).await["spent_usd"]) + 9.0;
    set(&gateway, limit).await;
    let mut receipts = 0.0;
    for reply in admitted {
        let ended = replica.attach(&reply.json()["id"]).ended().await;
        assert_eq!((&ended["state"], &ended["end_reason"]), (&json!("stopped"), &json!("budget")));
        assert!(
            (dollars(&ended["cost_usd"]) - dollars(&ended["billed_s"])).abs() < 1e-6,
            "{ended}"
        );
        receipts += dollars(&ended["cost_usd"]);
    }
    assert!((limit..=limit + 3.0 * 2.0).contains(&receipts), "{receipts} against {limit}");
    let standing = gateway.get("/v1/budgets/team").await.ok();
    assert!((dollars(&standing["spent_usd"]) - receipts).abs() < 1e-6);
    assert_eq!((&standing["reserved_usd"], &standing["left_usd"]), (&json!(0.0), &json!(0.0)));
}

#[tokio::test]
async fn a_spent_budget_keeps_paused_sandboxes_and_does_not_let_them_resume() {
    let gateway = dollar_a_second().start().await;
    let paused = gateway.sandbox_with(asking(json!({}))).await;
    paused.sh("echo kept > /tmp/file").await;
    paused.post("/pause", json!({})).await.ok();
    let running = gateway.sandbox_with(asking(json!({}))).await;
    set(&gateway, 0.0).await;
    assert_eq!(running.ended().await["detail"], "the budget `team` of $0 is spent");
    paused.post("/resume", json!({})).await.problem(402, "budget_exceeded");
    assert_eq!(paused.status().await["state"], "paused");

    gateway.delete("/v1/budgets/team").await.ok();
    paused.post("/resume", json!({})).await.ok();
    assert_eq!(paused.sh("cat /tmp/file").await, "kept");
}

#[tokio::test]
async fn a_fork_that_is_only_partly_affordable_leaves_no_copy() {
    let gateway = dollar_a_second().start().await;
    let original = gateway.sandbox_with(asking(json!({}))).await;
    set(&gateway, 1790.0).await;
    original.post("/fork", json!({"count": 2})).await.problem(402, "budget_exceeded");
    assert_eq!(list(&gateway, "state=queued,starting,running").await.len(), 1);
    original.post("/fork", json!({"count": 1})).await.ok();
}

#[tokio::test]
async fn a_restart_through_rock_is_admitted_like_a_start() {
    let gateway = dollar_a_second().start().await;
    let rock = async |route: &str, body: Value| {
        gateway.post(&format!("/apis/envs/sandbox/v1/{route}"), body).await.json()
    };
    let started = rock("start", json!({"image": "host", "auto_delete_seconds": 600})).await;
    let id = json!({"sandbox_id": started["result"]["sandbox_id"]});
    assert_eq!(rock("stop", id.clone()).await["status"], "Success");
    set(&gateway, 0.0).await;
    let refused = rock("restart", id.clone()).await;
    assert!(
        refused["status"] == "Failed" && refused.to_string().contains("budget `team`"),
        "{refused}"
    );
    set(&gateway, 1e6).await;
    assert_eq!(rock("restart", id).await["status"], "Success");
}

#[tokio::test]
async fn a_queued_start_is_checked_when_it_arrives_and_again_at_its_turn() {
    let gateway = with(&[local("own", 1, "max_sandboxes = 1")]).start().await;
    let first = gateway.sandbox_with(asking(json!({}))).await;
    let (_, reply) = enqueue(&gateway, json!({"user": "red"})).await;
    gateway.put("/v1/budgets/red", json!({"limit_usd": 599, "user": "red"})).await.ok();
    start(&gateway, json!({"user": "red"})).await.problem(402, "budget_exceeded");
    first.stop().await;
    assert!(reply.await.unwrap().problem(402, "budget_exceeded").contains("`red`"));
}

#[tokio::test]
async fn a_budget_binds_what_it_names_and_only_admins_change_it() {
    let gateway = dollar_a_second().start().await;
    let admin = gateway.with_key(&gateway.key(&["admin", "--admin"]).await);
    let red = gateway.with_key(&gateway.key(&["red"]).await);
    let none = json!({"limit_usd": 0, "key": "red", "experiment": "big", "period": "day"});
    red.put("/v1/budgets/reds", none.clone()).await.problem(403, "admin_only");
    admin.put("/v1/budgets/reds", none).await.ok();
    set(&admin, 1e6).await;

    let cause = start(&red, json!({"experiment": "big"})).await.problem(402, "budget_exceeded");
    assert!(cause.contains("`reds` of $0 a day"), "{cause}");
    dry_run(&red, json!({"experiment": "big"})).await.problem(402, "budget_exceeded");
    start(&red, json!({"experiment": "small"})).await.ok();
    start(&admin, json!({"experiment": "big"})).await.ok();

    assert_eq!(admin.get("/v1/budgets").await.ok()["budgets"].as_array().unwrap().len(), 2);
    assert_eq!(red.get("/v1/budgets").await.ok()["budgets"].as_array().unwrap().len(), 1);
    red.get("/v1/budgets/team").await.problem(404, "not_found");
    red.delete("/v1/budgets/reds").await.problem(403, "admin_only");
}

#[tokio::test]
async fn a_bad_budget_is_refused_with_the_field_at_fault() {
    let gateway = dollar_a_second().start().await;
    for (name, body, field) in [
        ("a", json!({"limit_usd": -1}), "limit_usd"),
        ("a", json!({"limit_usd": 1, "period": "week"}), "period"),
        ("a", json!({"limit_usd": 1, "experiment": " "}), "experiment"),
        ("a", json!({"limit_usd": 1, "user": "a\0"}), "user"),
        ("a", json!({"limit_usd": 1, "key": "nobody"}), "key"),
        ("a%20b", json!({"limit_usd": 1}), "name"),
    ] {
        let cause =
            gateway.put(&format!("/v1/budgets/{name}"), body).await.problem(422, "invalid_request");
        assert!(cause.starts_with(field), "{cause}");
    }
    gateway.delete("/v1/budgets/a").await.problem(404, "not_found");
}
