//! Bad input gets an error that names the cause, and leaves nothing behind.

use reqwest::Method;
use sandgate_harness::{Gateway, Reply, json};

#[tokio::test]
async fn a_bad_start_names_its_field_and_leaves_no_row() {
    let gateway = Gateway::start().await;
    for (field, value) in [
        ("memory", json!("lots")),
        ("memory", json!(8)),
        ("cpus", json!("two")),
        ("cpus", json!(0)),
        ("idle_timeout_s", json!(-1)),
        ("backend", json!("nowhere")),
        ("image", json!(" ")),
        ("image", json!("a\0b")),
        ("env", json!({"A=B": "1"})),
        ("labels", json!({"a": "x".repeat(2000)})),
        ("imgae", json!("host")),
    ] {
        let mut body = json!({"image": "host"});
        body[field] = value;
        let detail = gateway.post("/v1/sandboxes", body).await.problem(422, "invalid_request");
        assert!(detail.contains(field), "{field}: {detail}");
    }
    for body in ["{", "{} x", &r#"{"env":"#.repeat(100_000)] {
        let reply =
            Reply::to(gateway.request(Method::POST, "/v1/sandboxes").body(body.to_owned())).await;
        assert!([400, 422].contains(&reply.status), "{reply:?}");
    }
    let listed = gateway.post("/v1/sandbox-groups", json!([1, {"image": "host"}])).await;
    assert!(listed.problem(422, "invalid_request").contains("not a list"));
    assert_eq!(gateway.count("SELECT COUNT(*) FROM sandboxes").await, 0);
}

#[tokio::test]
async fn a_body_may_come_from_any_editor() {
    let gateway = Gateway::start().await;
    let body = "\u{feff}{\r\n\"image\": \"host\", \"memory\": \"1 GB\", \"cpus\": null\r\n}\r\n";
    let started = Reply::to(gateway.request(Method::POST, "/v1/sandboxes/").body(body)).await.ok();
    assert_eq!(started["memory_bytes"], 1 << 30);
}

#[tokio::test]
async fn a_failed_start_gives_its_cause_and_its_cost() {
    let gateway = Gateway::start().await;
    let failed = gateway.post("/v1/sandboxes", json!({"image": "absent:1", "pull": "never"})).await;
    assert!(failed.problem(424, "start_failed").contains("absent:1"));
    assert_eq!(
        gateway.get("/v1/usage/failures").await.ok()["sandboxes"],
        json!({"start_failed": 1})
    );
    assert_eq!(
        gateway.count("SELECT COUNT(*) FROM cost_intervals WHERE ended_at IS NOT NULL").await,
        1
    );
    assert_eq!(gateway.count("SELECT COUNT(*) FROM sandboxes WHERE check_at IS NOT NULL").await, 0);
}

#[tokio::test]
async fn what_is_not_there_is_a_problem_too() {
    let gateway = Gateway::start().await;
    assert!(gateway.get("/v1/sandboxes/absent").await.problem(404, "not_found").contains("absent"));
    gateway.get("/v1/sandboxes/a%00b").await.problem(404, "not_found");
    gateway.get("/v2/nothing").await.problem(404, "no_such_route");
    gateway.put("/v1/sandboxes", json!({})).await.problem(405, "no_such_route");
    for (query, field) in
        [("group_by=colour", "colour"), ("from=yesterday", "from"), ("groupby=day", "groupby")]
    {
        assert!(
            gateway
                .get(&format!("/v1/usage/cost?{query}"))
                .await
                .problem(422, "invalid_request")
                .contains(field)
        );
    }
}

#[tokio::test]
async fn a_bad_configuration_or_database_stops_the_start_with_its_cause() {
    let gateway = Gateway::start().await;
    let complaint = |arguments: &[&str]| {
        let output = gateway.cli(&["serve"]).args(arguments).output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    let file = gateway.folder().join("bad.toml");
    for (config, named) in [
        ("[sandbox]", "sandbox"),
        ("[backends.a]\nkind = 'local'\nnamespace = 'x'", "namespace"),
        ("[backends.a]\nkind = 'docker'", "docker"),
        ("[backends.a]\nkind = 'local'\nprice = { vcpu_hour = -1, gib_hour = 0 }", "dollars"),
        ("[routing]\norder = ['absent']", "absent"),
        ("[sandboxes]\nmemory = 8", "with a unit"),
        ("[sandboxes]\nmax_output = 16", "max_output"),
        ("[sandboxes]\nmax_lifetime_s = 0", "max_lifetime_s"),
        ("[limits]\nmax_upload = 64", "max_upload"),
        ("[limits]\nheader_timeout_s = 0", "header_timeout_s"),
    ] {
        std::fs::write(&file, config).unwrap();
        let complaint = complaint(&["--config", file.to_str().unwrap()]);
        assert!(complaint.contains(named), "{complaint}");
    }
    let complaint = complaint(&["--database-url", "postgres://me:hunter2@127.0.0.1:1/db"]);
    assert!(
        complaint.contains("127.0.0.1:1")
            && complaint.contains("refused")
            && !complaint.contains("hunter2"),
        "{complaint}"
    );
}
