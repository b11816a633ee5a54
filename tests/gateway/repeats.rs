//! Calls that are repeated or interrupted, and configurations that change under running sandboxes.

use reqwest::Method;
use sandgate_harness::{Client, Gateway, Reply, Value, eventually, json};

async fn keyed(client: &Client, path: &str, body: Value) -> Reply {
    Reply::to(client.request(Method::POST, path).header("Idempotency-Key", "k").json(&body)).await
}

#[tokio::test]
async fn a_repeated_group_start_that_fails_spares_the_first_ones_sandboxes() {
    let gateway = Gateway::start().await;
    let group =
        || keyed(&gateway, "/v1/sandbox-groups", json!({"count": 2, "sandbox": {"image": "host"}}));
    let started = group().await.ok();
    gateway.attach(&started["sandboxes"][0]["id"]).stop().await;
    group().await.problem(409, "sandbox_stopped");
    assert_eq!(gateway.attach(&started["sandboxes"][1]["id"]).sh("echo ok").await, "ok");
}

#[tokio::test]
async fn a_repeated_fork_gives_the_same_copy_and_one_that_cannot_fit_is_refused() {
    let gateway = Gateway::builder().config("max_sandboxes = 3").start().await;
    let fork = gateway.sandbox().await.path("/fork");
    assert!(
        gateway
            .post(&fork, json!({"count": 3}))
            .await
            .problem(422, "invalid_request")
            .contains("max_sandboxes")
    );
    let copy = async || keyed(&gateway, &fork, json!({})).await.ok()["sandboxes"][0]["id"].take();
    assert_eq!(copy().await, copy().await);
}

#[tokio::test]
async fn a_command_that_a_pause_catches_is_not_reported_as_refused() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let path = sandbox.path("/exec");
    let command = || {
        keyed(
            &gateway,
            &path,
            json!({"command": "echo x >>/tmp/n; until [ -e /tmp/go ]; do sleep 0.05; done; cat /tmp/n"}),
        )
    };
    let pause = async {
        eventually("it began", async || sandbox.read("/tmp/n").await.status == 200).await;
        sandbox.post("/pause", json!({})).await.ok();
    };
    tokio::join!(command(), pause).0.problem(502, "outcome_unknown");
    sandbox.post("/resume", json!({})).await.ok();
    sandbox.write("/tmp/go", "").await.ok();
    assert_eq!(command().await.ok()["stdout"], "x\n");
}

#[tokio::test]
async fn an_admin_can_stop_the_meter_of_a_sandbox_whose_backend_was_renamed() {
    let mut gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    gateway.restart_with(|builder| builder.backends("[backends.renamed]\nkind = 'local'"));
    assert_eq!(sandbox.stop().await["state"], "stopped");
    gateway.restart_with(|builder| builder.backends("[backends.test]\nkind = 'local'"));
}

#[tokio::test]
async fn after_a_restart_a_repeat_does_not_run_and_a_session_says_that_it_is_new() {
    let gateway = Gateway::start().await;
    let rock = async |route: &str, body| {
        gateway.post(&format!("/apis/envs/sandbox/v1/{route}"), body).await.ok()["result"].take()
    };
    let started = rock("start", json!({"image": "host", "auto_delete_seconds": 600})).await;
    let sandbox = gateway.attach(&started["sandbox_id"]);
    let path = sandbox.path("/exec");
    let command = || keyed(&gateway, &path, json!({"command": "echo x >>/ran"}));
    command().await.ok();
    assert!(!sandbox.run_in("lost", "A=1").await.shell_replaced);
    for route in ["stop", "restart"] {
        rock(route, json!({"sandbox_id": sandbox.id})).await;
    }

    command().await.problem(502, "outcome_unknown");
    assert_eq!(sandbox.sh("cat /ran").await, "x");
    for (session, replaced) in [("lost", true), ("lost", false), ("new", false)] {
        assert_eq!(sandbox.run_in(session, "true").await.shell_replaced, replaced, "{session}");
    }
    for route in ["stop", "delete"] {
        rock(route, json!({"sandbox_id": sandbox.id})).await;
    }
}
