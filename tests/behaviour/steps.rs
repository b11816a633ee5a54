//! Writes, commands and reads in one round trip.

use reqwest::Method;
use sandgate_harness::{Gateway, Reply, json};

#[tokio::test]
async fn actions_run_in_order_and_share_the_sandbox() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let actions = json!([
        {"write": {"path": "/tmp/a/names", "content": "b\na\n"}},
        {"write": {"path": "/tmp/a/raw", "content": "/wA=\n", "encoding": "base64"}},
        {"exec": {"command": "sort names > $TO", "session": "s", "cwd": "/tmp/a", "env": {"TO": "it's"}}},
        {"exec": {"command": ["cat", "raw"], "cwd": "/tmp/a"}},
        {"read": {"path": "/tmp/a/it's"}},
    ]);
    let step = sandbox.post("/steps", json!({"actions": actions})).await.ok();
    assert_eq!(step["ok"], true, "{step}");
    assert_eq!(step["results"][1], json!({"write": {"bytes": 2}}));
    assert_eq!(step["results"][3]["exec"]["stdout"], "\\xff\0");
    assert_eq!(step["results"][4], json!({"read": {"content": "a\nb\n"}}));
    assert_eq!(sandbox.run_in("s", "pwd").await.success(), "/tmp/a");
}

#[tokio::test]
async fn a_step_stops_at_its_first_failure() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    sandbox.sh("dd if=/dev/zero of=/tmp/huge bs=1 count=0 seek=1G").await;
    let after = json!({"write": {"path": "/tmp/after", "content": ""}});
    for (action, pointer, expected) in [
        (json!({"exec": {"command": "exit 3"}}), "/exec/exit_code", json!(3)),
        (
            json!({"exec": {"command": "sleep 60", "timeout_s": 0.2}}),
            "/exec/ended",
            json!("timeout"),
        ),
        (json!({"read": {"path": "/missing"}}), "/error/code", json!("not_found_in_sandbox")),
        (json!({"read": {"path": "/tmp/huge"}}), "/error/code", json!("limit_reached")),
        (
            json!({"write": {"path": "/tmp", "content": ""}}),
            "/error/code",
            json!("invalid_request"),
        ),
    ] {
        let step = sandbox.post("/steps", json!({"actions": [action, after]})).await.ok();
        assert_eq!((&step["ok"], step["results"].as_array().unwrap().len()), (&json!(false), 1));
        assert_eq!(step["results"][0].pointer(pointer), Some(&expected), "{step}");
    }

    let garbled = json!({"write": {"path": "/tmp/b", "content": "!", "encoding": "base64"}});
    let refused = sandbox.post("/steps", json!({"actions": [after, garbled]})).await;
    assert!(refused.problem(422, "invalid_request").contains("actions[1].write.content"));
    let too_many = sandbox.post("/steps", json!({"actions": vec![after; 257]})).await;
    assert!(too_many.problem(422, "invalid_request").contains("256"));
    assert_eq!(sandbox.read("/tmp/after").await.status, 404);
}

#[tokio::test]
async fn a_repeated_step_runs_once() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let step = |command: &str| {
        let actions = json!([{"exec": {"command": command}}, {"read": {"path": "/tmp/n"}}]);
        let request = sandbox.request(Method::POST, "/steps").header("Idempotency-Key", "k");
        Reply::to(request.json(&json!({"actions": actions})))
    };
    let first = step("echo x >> /tmp/n").await.ok();
    assert_eq!(step("echo x >> /tmp/n").await.ok(), first);
    assert_eq!(sandbox.sh("cat /tmp/n").await, "x");
    step("true").await.problem(409, "conflict");
}
