//! Starts, ends, lists and keys.

use reqwest::Method;
use sandgate_harness::{Client, Gateway, Reply, Value, eventually, json};

use super::{Enveloped, ROCK, Rock, assert_has, small};

async fn start_with_header(client: &Client, header: (&str, &str), fields: Value) -> Reply {
    let request = client.request(Method::POST, &format!("{ROCK}/start_async"));
    Reply::to(request.header(header.0, header.1).json(&small(fields))).await
}

#[tokio::test]
async fn a_bad_start_names_its_field_and_leaves_no_sandbox() {
    let gateway = Gateway::start().await;
    for (fields, named) in [
        (json!({"image": null}), "image"),
        (json!({"cpus": "two"}), "cpus"),
        (json!({"memory": "lots"}), "memory"),
        (json!({"memory": "65g"}), "max_memory"),
        (json!({"auto_clear_time_minutes": -1}), "auto_clear_time_minutes"),
        (json!({"auto_delete_seconds": -1}), "auto_delete_seconds"),
        (json!({"num_gpus": 0.5}), "num_gpus"),
        (json!({"sandbox_id": "../up"}), "sandbox_id"),
        (json!({"pull": "often"}), "pull"),
    ] {
        let reply = gateway.post(&format!("{ROCK}/start_async"), small(fields)).await;
        assert_has(reply.failure("invalid_request"), named);
        assert_eq!(reply.ok()["result"]["code"], 4000);
    }
    let broken = gateway.request(Method::POST, &format!("{ROCK}/start_async")).body("{\"image\":");
    Reply::to(broken).await.failure("invalid_json");
    assert_eq!(gateway.count("SELECT COUNT(*) FROM sandboxes").await, 0);
}

#[tokio::test]
async fn a_failed_start_gives_its_cause_to_the_start_and_to_every_poll() {
    let gateway = Gateway::start().await;
    let start = json!({"image": "localhost/absent:1", "pull": "never", "sandbox_id": "doomed"});

    let reply = gateway.post(&format!("{ROCK}/start"), small(start)).await;
    assert_has(reply.failure("start_failed"), "absent");
    assert_eq!(reply.ok()["result"]["code"], 5000);

    let poll = gateway.get(&format!("{ROCK}/get_status?sandbox_id=doomed")).await;
    assert_has(poll.failure("start_failed"), "absent");
    let status = Rock(gateway.attach(&json!("doomed"))).get("get_status").await.result();
    assert_eq!(status["status"]["image_pull"]["status"], "failed");
}

#[tokio::test]
async fn a_cluster_is_a_backend_or_a_name_that_the_operator_lists() {
    let gateway = Gateway::builder().config("[rock]\nclusters = ['old']").start().await;
    for cluster in ["test", "old"] {
        let started = start_with_header(&gateway, ("x-cluster", cluster), json!({})).await.result();
        assert_eq!(started["hostName"], "test");
    }
    let refused = start_with_header(&gateway, ("x-cluster", "tset"), json!({})).await;
    assert_has(refused.failure("invalid_request"), "`tset` is not a backend (test)");
}

#[tokio::test]
async fn status_polls_put_off_auto_clear_and_lists_do_not() {
    let gateway = Gateway::start().await;
    let three_seconds = json!({"auto_clear_time_minutes": 0.05});
    let polled = Rock::start_with(&gateway, three_seconds.clone()).await;
    let keep_polling = async {
        while polled.get("get_status").await.result()["is_alive"] == true {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    let list_another = async {
        let listed = Rock::start_with(&gateway, three_seconds).await;
        let batch = json!({"sandbox_ids": [listed.0.id, polled.0.id]});
        eventually("only the polled one is left", async || {
            gateway.get(&format!("{ROCK}/sandboxes")).await.result();
            let found = gateway.post(&format!("{ROCK}/sandboxes/batch"), batch.clone()).await;
            found.result()["statuses"][0]["sandbox_id"] == polled.0.id
        })
        .await;
        listed
    };
    let listed = tokio::select! {
        () = keep_polling => panic!("the polled one was cleared"),
        listed = list_another => listed,
    };

    assert_has(listed.run("true").await.failure("sandbox_stopped"), "idle");
    assert_eq!(listed.get("is_alive").await.result()["isAlive"], false);
    listed.call("stop", json!({})).await.result();
}

#[tokio::test]
async fn lists_are_filtered_and_paged() {
    let gateway = Gateway::start().await;
    let mut ids = Vec::new();
    for experiment in ["a", "b", "a"] {
        let started = start_with_header(&gateway, ("x-experiment-id", experiment), json!({})).await;
        ids.push(started.result()["sandbox_id"].take());
    }
    let list = async |query: &str| gateway.get(&format!("{ROCK}/sandboxes?{query}")).await;

    for (page, id, has_more) in [(1, &ids[2], true), (2, &ids[0], false)] {
        let query = format!("experiment_id=a&user_id=default&page_size=1&page={page}");
        let found = list(&query).await.result();
        assert_eq!(&found["items"][0]["sandbox_id"], id);
        assert_eq!((&found["total"], &found["has_more"]), (&json!(2), &json!(has_more)));
    }
    assert_has(list("experiment=a").await.failure("invalid_request"), "experiment_id");
    assert_has(list("page=0").await.failure("invalid_request"), "page");
}

#[tokio::test]
async fn statistics_are_shares_of_what_the_sandbox_was_given() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    let memory =
        async || sandbox.get("get_sandbox_statistics").await.result()["mem"].as_f64().unwrap();
    assert!(memory().await < 25.0);

    sandbox.sh("python3 -c 'import time; held = b\"x\" * (128 << 20); time.sleep(300)' &").await;

    eventually("half of its memory is in use", async || (50.0..75.0).contains(&memory().await))
        .await;
}

#[tokio::test]
async fn a_key_reaches_only_its_own_sandboxes_and_catalogue() {
    let gateway = Gateway::start().await;
    let mut clients = Vec::new();
    for arguments in [&["red"][..], &["blue"], &["root", "--admin"]] {
        clients.push(gateway.with_key(&gateway.key(arguments).await));
    }
    let [red, blue, admin] = &clients[..] else { unreachable!() };
    let sandbox = Rock::start(red).await;

    let keyless = Rock(gateway.attach(&json!(sandbox.0.id))).run("true").await;
    keyless.failure("unauthenticated");
    assert_eq!(keyless.status, 401);
    let as_blue = Rock(blue.attach(&json!(sandbox.0.id)));
    as_blue.run("true").await.failure("not_found");
    as_blue.call("stop", json!({})).await.result();
    assert_eq!(blue.get(&format!("{ROCK}/sandboxes")).await.result()["total"], 0);
    assert_eq!(sandbox.sh("echo alive").await, "alive");

    let named = || json!({"env_name": "swe"});
    admin.post("/env/register", json!({"env_name": "swe", "image": "shared"})).await.ok();
    red.post("/env/register", json!({"env_name": "swe", "image": "own"})).await.ok();
    assert_eq!(red.post("/env/get", named()).await.ok()["image"], "own");
    assert_eq!(blue.post("/env/get", named()).await.ok()["image"], "shared");
    blue.post("/env/delete", named()).await.problem(403, "admin_only");
    red.post("/env/delete", named()).await.ok();
    assert_eq!(red.post("/env/get", named()).await.ok()["image"], "shared");
    gateway.post("/env/list", json!({})).await.problem(401, "unauthenticated");
}

#[tokio::test]
async fn kept_files_go_after_auto_delete_seconds() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start_with(&gateway, json!({"auto_delete_seconds": 1})).await;
    sandbox.call("stop", json!({})).await.result();

    let deleted = async || sandbox.get("get_status").await.result()["state"] == "deleted";
    eventually("it is deleted", deleted).await;

    let restart = format!("{ROCK}/sandboxes/{}/restart", sandbox.0.id);
    assert_eq!(gateway.post(&restart, json!({})).await.ok()["result"]["code"], 4000);
}
