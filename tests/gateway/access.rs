//! Keys, and what guards a gateway that has none.

use reqwest::Method;
use sandgate_harness::{Gateway, Reply, eventually, json};

#[tokio::test]
async fn without_keys_web_pages_are_refused() {
    let gateway = Gateway::start().await;
    let list_with = |name: &'static str, value: &str| {
        Reply::to(gateway.request(Method::GET, "/v1/sandboxes").header(name, value))
    };
    list_with("Origin", &gateway.url).await.ok();
    list_with("Host", "localhost:1").await.ok();
    for (name, value) in [
        ("Host", "rebound.test"),
        ("Host", "127.0.0.1.rebound.test"),
        ("Origin", "http://page.test"),
        ("Origin", "http://127.0.0.1:1"),
        ("Origin", "null"),
    ] {
        assert!(list_with(name, value).await.problem(403, "foreign_origin").contains(name));
    }
}

#[tokio::test]
async fn without_keys_a_forwarded_request_is_refused() {
    let gateway = Gateway::start().await;
    let list = || gateway.request(Method::GET, "/v1/sandboxes");
    for name in ["forwarded", "x-forwarded-for", "x-forwarded-proto", "x-real-ip", "via"] {
        let refusal = Reply::to(list().header(name, "127.0.0.1")).await;
        assert!(refusal.problem(403, "foreign_origin").contains(name));
    }
    let public = gateway.post("/sandboxes", json!({"templateID": "host"})).await.ok();
    let to_port = gateway
        .request(Method::GET, "/")
        .header("E2b-Sandbox-Id", public["sandboxID"].as_str().unwrap())
        .header("E2b-Sandbox-Port", "8000");
    assert_eq!(Reply::to(to_port.header("X-Forwarded-For", "192.0.2.1")).await.status, 403);
    Reply::to(gateway.request(Method::GET, "/health").header("Via", "1.1 proxy")).await.ok();

    let key = gateway.key(&["team"]).await;
    Reply::to(list().bearer_auth(key).header("X-Forwarded-For", "192.0.2.1")).await.ok();
}

#[tokio::test]
async fn a_key_works_in_every_place_until_it_is_revoked() {
    let gateway = Gateway::start().await;
    let key = gateway.key(&["team"]).await;
    let list = || gateway.request(Method::GET, "/v1/sandboxes");
    let bearer = format!("Bearer {key}");
    for request in [
        list().header("Authorization", &bearer),
        list().header("XRL-Authorization", &bearer),
        list().header("X-Key", &key),
        list().header("X-API-Key", &key).bearer_auth("a proxy's own token"),
        list().basic_auth("anyone", Some(&key)),
    ] {
        Reply::to(request).await.ok();
    }
    gateway.with_key("sg_wrong").get("/v1/sandboxes").await.problem(401, "unauthenticated");
    assert_eq!(
        gateway
            .count(&format!("SELECT COUNT(*) FROM api_keys WHERE sha256 LIKE '%{}%'", &key[3..]))
            .await,
        0
    );

    assert!(gateway.cli(&["keys", "revoke", "team"]).status().unwrap().success());
    eventually("the key stopped working", async || {
        gateway.with_key(&key).get("/v1/sandboxes").await.status == 401
    })
    .await;
    // The last key's end does not open the gateway again.
    gateway.get("/v1/sandboxes").await.problem(401, "unauthenticated");
    gateway.get("/health").await.ok();
    gateway.get("/openapi.json").await.ok();
}

#[tokio::test]
async fn a_key_sees_only_its_own() {
    let gateway = Gateway::start().await;
    let owner = gateway.with_key(&gateway.key(&["owner"]).await);
    let other = gateway.with_key(&gateway.key(&["other"]).await);
    let admin = gateway.with_key(&gateway.key(&["admin", "--admin"]).await);
    let start = async |client: &sandgate_harness::Client| {
        let request =
            client.request(Method::POST, "/v1/sandboxes").header("Idempotency-Key", "same");
        Reply::to(request.json(&json!({"image": "host"}))).await.ok()["id"].clone()
    };
    let id = start(&owner).await;
    let snapshot = owner.attach(&id).post("/snapshots", json!({})).await.ok()["id"].clone();

    other.attach(&id).post("/exec", json!({"command": "true"})).await.problem(404, "not_found");
    other.post("/v1/sandboxes", json!({"snapshot": snapshot})).await.problem(404, "not_found");
    assert_eq!(other.get("/v1/sandboxes?key=owner").await.ok()["sandboxes"], json!([]));
    assert_eq!(other.get("/v1/snapshots").await.ok()["snapshots"], json!([]));
    assert_eq!(other.get("/v1/usage/cost?group_by=key").await.ok()["rows"], json!([]));
    assert_eq!(other.get("/v1/usage/latency?group_by=key").await.ok()["rows"], json!([]));
    other.get("/metrics").await.problem(403, "admin_only");
    assert_ne!(start(&other).await, id);

    assert_eq!(admin.attach(&id).sh("echo ok").await, "ok");
    assert_eq!(admin.get("/v1/usage/cost?group_by=key").await.ok()["rows"][1]["key"], "owner");
}
