//! From an image to a template, and what is billed.

use std::sync::atomic::Ordering::Relaxed;

use sandgate_harness::{
    Client, E2bStandIn, Gateway, Value, eventually, json,
    oci::{Layer, TestImage},
};

use crate::{IMAGE, on_e2b};

pub(crate) fn image(gateway: &Gateway) -> String {
    let layer = Layer::system();
    let settings =
        json!({"Env": ["PATH=/bin:/usr/bin", "A=it's $1"], "WorkingDir": "/w", "User": "1234"});
    TestImage::of([layer]).with(settings).publish(gateway)
}

fn builds(stand_in: &E2bStandIn) -> usize {
    stand_in
        .proxy
        .requests
        .lock()
        .unwrap()
        .iter()
        .filter(|request| request.uri.path() == "/v3/templates")
        .count()
}

#[tokio::test]
async fn an_image_is_built_once_for_each_size_and_keeps_its_settings() {
    let (gateway, stand_in) = on_e2b("").await;
    let image = image(&gateway);
    let group = json!({"count": 4, "sandbox": {"image": image, "cpus": 2.5, "memory": "1001M"}});
    let started =
        gateway.post("/v1/sandbox-groups", group.clone()).await.ok()["sandboxes"][0].take();
    assert_eq!((&started["cpus"], &started["memory_bytes"]), (&json!(4.0), &json!(1002 << 20)));
    assert_eq!(
        gateway.attach(&started["id"]).sh(r#"echo "$A" $PWD $(id -u)"#).await,
        "it's $1 /w 1234"
    );

    gateway.replica().post("/v1/sandbox-groups", group).await.ok();
    assert_eq!(builds(&stand_in), 1);

    let list = gateway.folder().join("images.txt");
    std::fs::write(&list, &image).unwrap();
    let mut prepare = gateway.cli(&[
        "images",
        "prepare",
        "--cpus",
        "2",
        "--memory",
        "4G",
        list.to_str().unwrap(),
    ]);
    assert!(prepare.status().unwrap().success() && prepare.status().unwrap().success());
    let prepared = gateway
        .sandbox_with(json!({"image": image, "cpus": 2, "memory": "4G", "pull": "never"}))
        .await;
    assert_eq!(builds(&stand_in), 2);
    // $0.0046 for 100 s.
    assert_eq!(prepared.status().await["usd_per_hour"], 0.1656);
}

#[tokio::test]
async fn a_failed_build_fails_the_start_with_its_reason_and_is_tried_again() {
    let (gateway, stand_in) = on_e2b("").await;
    let start = json!({"image": image(&gateway)});
    stand_in.proxy.fails_builds.store(true, Relaxed);
    assert!(
        gateway
            .post("/v1/sandboxes", start.clone())
            .await
            .problem(424, "start_failed")
            .contains("os-release")
    );
    stand_in.proxy.fails_builds.store(false, Relaxed);
    gateway.post("/v1/sandboxes", start).await.ok();
}

/// The requests so far whose path ends like this.
fn requests_to(stand_in: &E2bStandIn, ending: &str) -> Vec<sandgate_harness::RecordedRequest> {
    let requests = stand_in.proxy.requests.lock().unwrap();
    requests.iter().filter(|request| request.uri.path().ends_with(ending)).cloned().collect()
}

/// Registers another build of the template that a gateway has registered. Returns the build's path.
async fn register_another_build(stand_in: &E2bStandIn) -> String {
    let body = serde_json::from_slice(&requests_to(stand_in, "/v3/templates")[0].body).unwrap();
    let ids: Value = Client::new(&stand_in.url).post("/v3/templates", body).await.ok();
    let [template, build] = ["templateID", "buildID"].map(|name| ids[name].as_str().unwrap());
    format!("/v2/templates/{template}/builds/{build}")
}

#[tokio::test]
async fn a_replica_follows_the_build_that_another_has_under_way() {
    let (gateway, stand_in) = on_e2b("").await;
    let (replica, start) = (gateway.replica(), json!({"image": image(&gateway)}));
    stand_in.proxy.holds_builds.store(true, Relaxed);
    let second = async {
        eventually("a build runs", async || !requests_to(&stand_in, "/status").is_empty()).await;
        let release = async {
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
            stand_in.proxy.holds_builds.store(false, Relaxed);
        };
        tokio::join!(replica.sandbox_with(start.clone()), release)
    };
    tokio::join!(gateway.sandbox_with(start.clone()), second);
    assert_eq!(builds(&stand_in), 1);
}

#[tokio::test]
async fn replicas_that_begin_the_same_build_at_once_all_get_their_sandbox() {
    let (gateway, _stand_in) = on_e2b("").await;
    let (second, third) = (gateway.replica(), gateway.replica());
    let start = json!({"image": image(&gateway)});
    futures::future::join_all([&gateway, &second, &third].map(|it| it.sandbox_with(start.clone())))
        .await;
}

#[tokio::test]
async fn a_cancelled_build_is_tried_again_and_its_template_is_kept() {
    let (gateway, stand_in) = on_e2b("").await;
    stand_in.proxy.holds_builds.store(true, Relaxed);
    let cancel = async {
        eventually("a build runs", async || !requests_to(&stand_in, "/status").is_empty()).await;
        // Starting a superseded build fails but cancels the running build. The last build is never
        // started, as if its gateway had died.
        let superseded = register_another_build(&stand_in).await;
        register_another_build(&stand_in).await;
        Client::new(&stand_in.url).post(&superseded, json!({})).await;
        stand_in.proxy.holds_builds.store(false, Relaxed);
    };
    tokio::join!(gateway.sandbox_with(json!({"image": image(&gateway)})), cancel);
    assert!(!stand_in.proxy.requests.lock().unwrap().iter().any(|it| it.method == "DELETE"));
}

#[tokio::test]
async fn prepare_does_not_take_a_registered_name_for_a_finished_build() {
    let (gateway, stand_in) = on_e2b("").await;
    let (image, list) = (image(&gateway), gateway.folder().join("images.txt"));
    std::fs::write(&list, &image).unwrap();
    let prepare = || gateway.cli(&["images", "prepare", list.to_str().unwrap()]).status().unwrap();
    stand_in.proxy.fails_builds.store(true, Relaxed);
    assert!(!prepare().success());
    let failing = register_another_build(&stand_in).await;
    Client::new(&stand_in.url).post(&failing, json!({})).await;
    assert!(!prepare().success());

    stand_in.proxy.fails_builds.store(false, Relaxed);
    assert!(prepare().success());
    gateway.sandbox_with(json!({"image": image, "pull": "never"})).await;
}

#[tokio::test]
async fn a_named_template_is_billed_at_its_own_size() {
    let (gateway, stand_in) = on_e2b("").await;
    let status = gateway
        .sandbox_with(json!({"image": IMAGE, "cpus": 8, "memory": "128M"}))
        .await
        .stop()
        .await;
    let really = stand_in.upstream.get("/v1/sandboxes").await.ok()["sandboxes"][0].take();
    assert_eq!(
        (&status["cpus"], &status["memory_bytes"]),
        (&really["cpus"], &really["memory_bytes"])
    );
    let expected =
        status["billed_s"].as_f64().unwrap() / 3600.0 * status["usd_per_hour"].as_f64().unwrap();
    let reported =
        gateway.get("/v1/usage/cost").await.ok()["rows"][0]["cost_usd"].as_f64().unwrap();
    assert!((reported - expected).abs() < 2e-9, "{reported} {expected}");

    let absent = gateway.post("/v1/sandboxes", json!({"image": "template:absent"})).await;
    assert!(absent.problem(424, "start_failed").contains("absent"));
}
