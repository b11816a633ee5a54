//! Whatever E2B or the workload does, no sandbox leaks and no command runs twice.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use futures::future::join_all;
use sandgate_harness::{eventually, json};

use crate::{IMAGE, on_e2b, sandbox};

#[tokio::test]
async fn a_lost_answer_makes_no_second_sandbox() {
    let (gateway, stand_in) = on_e2b("").await;
    stand_in.proxy.loses_next_create.store(true, Relaxed);
    assert_eq!(sandbox(&gateway).await.sh("echo ok").await, "ok");
    assert_eq!(stand_in.upstream.count("SELECT COUNT(*) FROM sandboxes").await, 1);
}

#[tokio::test]
async fn without_idempotency_keys_the_unlinked_twin_ends_and_the_linked_one_is_renewed() {
    let (gateway, stand_in) = on_e2b("backstop_s = 4").await;
    stand_in.proxy.honours_idempotency_keys.store(false, Relaxed);
    stand_in.proxy.loses_next_create.store(true, Relaxed);
    let sandbox = sandbox(&gateway).await;
    assert_eq!(sandbox.sh("sleep 6; echo ok").await, "ok");
    eventually("only one is left", async || stand_in.live_sandboxes().await == 1).await;
}

#[tokio::test]
async fn without_a_gateway_the_backstop_ends_it() {
    let (mut gateway, stand_in) = on_e2b("backstop_s = 3").await;
    let id = json!(sandbox(&gateway).await.id);
    gateway.kill();
    eventually("E2B ended it", async || stand_in.live_sandboxes().await == 0).await;
    gateway.restart();
    let gone = sandgate_harness::Client::new(&gateway.url).attach(&id);
    gone.post("/exec", json!({"command": "true"})).await.problem(424, "backend_lost");
}

#[tokio::test]
async fn a_clamped_timeout_is_a_fault_with_its_cause_and_no_exit_code() {
    let (gateway, stand_in) = on_e2b("backstop_s = 4").await;
    stand_in.proxy.max_run_s.store(5, Relaxed);
    let cut_short = sandbox(&gateway).await.post("/exec", json!({"command": "sleep 60"})).await;
    assert!(cut_short.problem(424, "backend_lost").contains("plan"));
}

#[tokio::test]
async fn a_start_waits_for_room_under_the_plans_limit() {
    let (gateway, stand_in) = on_e2b("").await;
    stand_in.proxy.max_sandboxes.store(1, Relaxed);
    let first = sandbox(&gateway).await;
    let refused =
        gateway.post("/v1/sandboxes", json!({"image": IMAGE, "startup_timeout_s": 1})).await;
    assert!(refused.problem(424, "start_failed").contains("concurrent"), "{refused:?}");
    let make_room = async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        first.stop().await
    };
    tokio::join!(sandbox(&gateway), make_room);
}

#[tokio::test]
async fn a_fork_has_its_own_secret_and_its_snapshot_goes_with_the_last_copy() {
    let (gateway, stand_in) = on_e2b("").await;
    let original = sandbox(&gateway).await;
    let secret = original.sh("echo prepared >/tmp/state; cat /.sandgate-e2b/secret").await;
    let copy = gateway.attach(&original.post("/fork", json!({})).await.ok()["sandboxes"][0]["id"]);
    assert_eq!(copy.sh("cat /tmp/state").await, "prepared");
    assert_ne!(copy.sh("cat /.sandgate-e2b/secret").await, secret);
    assert_eq!(
        gateway
            .count(&format!("SELECT COUNT(*) FROM sandboxes WHERE record LIKE '%{secret}%'"))
            .await,
        0
    );

    let snapshots = async || stand_in.upstream.count("SELECT COUNT(*) FROM snapshots").await;
    assert_eq!(
        (snapshots().await, gateway.get("/v1/snapshots").await.ok()["snapshots"].clone()),
        (1, json!([]))
    );
    copy.stop().await;
    eventually("the snapshot went", async || snapshots().await == 0).await;
}

#[tokio::test]
async fn the_agent_opens_no_link_without_its_secret() {
    let (gateway, _stand_in) = on_e2b("").await;
    let knock = r#"curl -so /dev/null -w '%{http_code}' --max-time 2 localhost:49970/link -H 'Connection: Upgrade' \
        -H 'Upgrade: websocket' -H 'Sec-WebSocket-Version: 13' -H 'Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA=='"#;
    let sandbox = sandbox(&gateway).await;
    for (header, status) in [
        ("", "401"),
        ("-H 'X-Sandgate-Secret: guess'", "401"),
        (r#"-H "X-Sandgate-Secret: $(cat /.sandgate-e2b/secret)""#, "101"),
    ] {
        assert_eq!(sandbox.run(&format!("{knock} {header}")).await.stdout, status);
    }
}

#[tokio::test]
async fn an_agent_that_is_killed_comes_back_and_repeats_nothing() {
    let (gateway, _stand_in) = on_e2b("").await;
    let sandbox = gateway.sandbox_with(json!({"image": IMAGE, "env": {"A": "kept"}})).await;
    for _ in 0..2 {
        let request =
            sandbox.request(reqwest::Method::POST, "/exec").header("Idempotency-Key", "k");
        let request = request.json(&json!({"command": "echo x >>/tmp/n; kill -9 $PPID"}));
        sandgate_harness::Reply::to(request).await.problem(502, "outcome_unknown");
    }
    assert_eq!(sandbox.sh("cat /tmp/n; echo $A").await, "x\nkept");
}

#[tokio::test]
async fn four_hundred_commands_at_once_share_one_socket() {
    let (gateway, stand_in) = on_e2b("").await;
    let sandbox = sandbox(&gateway).await;
    // None can end before all have begun.
    let command = "echo >>/tmp/n; until [ -e /tmp/go ]; do sleep 1; done";
    let release = async {
        eventually("all began", async || sandbox.read("/tmp/n").await.bytes.len() == 400).await;
        sandbox.write("/tmp/go", "").await.ok();
    };
    tokio::join!(join_all((0..400).map(|_| sandbox.sh(command))), release);
    assert_eq!(
        stand_in
            .proxy
            .requests
            .lock()
            .unwrap()
            .iter()
            .filter(|request| request.uri.path() == "/link")
            .count(),
        1
    );
}

#[tokio::test]
async fn two_deployments_on_one_account_leave_each_other_alone() {
    let (gateway, stand_in) = on_e2b("").await;
    let sandbox = sandbox(&gateway).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    let lists = || {
        stand_in
            .proxy
            .requests
            .lock()
            .unwrap()
            .iter()
            .filter(|request| request.uri.query().is_some_and(|query| query.contains("metadata")))
            .count()
    };
    let lists_before = lists();
    let _other =
        sandgate_harness::Gateway::builder().backends("").e2b("cloud", &stand_in).start().await;
    eventually("the other swept", async || lists() > lists_before).await;
    assert_eq!(sandbox.sh("sleep 1; echo ok").await, "ok");
}
