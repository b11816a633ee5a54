//! From an image to a template, and what is billed.

use std::sync::atomic::Ordering::Relaxed;

use sandgate_harness::{
    E2bStandIn, Gateway, json,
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
