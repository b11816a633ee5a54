//! Lists, reports, receipts and metrics.

use sandgate_harness::{Gateway, Value, json};

#[tokio::test]
async fn a_list_comes_in_pages_that_miss_nothing() {
    let gateway = Gateway::start().await;
    gateway
        .post("/v1/sandbox-groups", json!({"count": 5, "sandbox": {"image": "host"}}))
        .await
        .ok();
    let (mut ids, mut path) =
        (std::collections::BTreeSet::new(), "/v1/sandboxes?limit=2".to_owned());
    for expected in [2, 2, 1] {
        let page = gateway.get(&path).await.ok();
        let sandboxes = page["sandboxes"].as_array().unwrap();
        assert_eq!((sandboxes.len(), page["next_cursor"].is_string()), (expected, expected == 2));
        ids.extend(sandboxes.iter().map(|sandbox| sandbox["id"].to_string()));
        path = format!(
            "/v1/sandboxes?limit=2&cursor={}",
            page["next_cursor"].as_str().unwrap_or_default()
        );
    }
    assert_eq!(ids.len(), 5);
}

#[tokio::test]
async fn every_call_is_recorded_with_its_outcome() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let failing = sandbox.post("/exec", json!({"command": "exit 1"})).await;
    let timing = failing.headers["server-timing"].to_str().unwrap();
    assert!(timing.starts_with("gateway;dur=") && timing.contains(", sandbox;dur="), "{timing}");
    assert_eq!(
        sandbox.exec(json!({"command": "sleep 30", "timeout_s": 0.3})).await.ended,
        "timeout"
    );
    sandbox.write("/tmp/a", "12345").await.ok();
    sandbox.stop().await;

    let latency = gateway.get("/v1/usage/latency?group_by=backend,operation").await.ok();
    let execute = &latency["rows"][0];
    assert_eq!(
        [&execute["operation"], &execute["count"], &execute["errors"]],
        [&json!("execute"), &json!(2), &json!(1)]
    );
    assert!(execute["p99_ms"].as_f64().unwrap() > 290.0);

    let receipt = sandbox.get("/receipt").await.ok();
    let calls =
        receipt["timeline"].as_array().unwrap().iter().filter(|event| event["state"].is_null());
    let calls = Value::from_iter(
        calls.map(|call| json!([call["operation"], call["outcome"], call["bytes"]])),
    );
    let expected = json!([
        ["start", "ok", 0],
        ["execute", "ok", 0],
        ["execute", "timeout", 0],
        ["write_file", "ok", 5],
        ["stop", "ok", 0]
    ]);
    assert_eq!(calls, expected);
    assert_eq!(receipt["charges"][0]["cost_usd"], receipt["sandbox"]["cost_usd"]);
    assert!(receipt["charges"][0]["busy_s"].as_f64().unwrap() >= 0.29);

    let metrics = gateway.get("/metrics").await.text();
    assert!(
        metrics.contains(
            r#"sandgate_calls_total{backend="test",operation="execute",outcome="timeout"} 1"#
        ),
        "{metrics}"
    );
}

#[tokio::test]
async fn a_formula_stays_text_in_csv() {
    let gateway = Gateway::start().await;
    for experiment in ["=1+1", "a,\"b\""] {
        gateway.sandbox_with(json!({"experiment": experiment})).await;
    }
    let one = gateway.get("/v1/usage/cost?experiment=%3D1%2B1").await.ok();
    assert_eq!(
        (one["rows"].as_array().unwrap().len(), &one["rows"][0]["experiment"]),
        (1, &json!("=1+1"))
    );
    let csv = gateway.get("/v1/usage/cost?group_by=experiment&format=csv").await.text();
    let lines = Vec::from_iter(csv.lines());
    assert_eq!(lines[0], "experiment,sandboxes,vcpu_seconds,gib_seconds,cost_usd,idle_share");
    assert!(lines[1].starts_with("'=1+1,1,") && lines[2].starts_with(r#""a,""b""",1,"#), "{csv}");
}
