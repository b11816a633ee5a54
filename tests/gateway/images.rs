//! Listing and freeing images, templates and snapshots, and keeping each key's apart.

use std::fs;

use sandgate_harness::{Gateway, eventually, json};

#[tokio::test]
async fn one_key_reaches_nothing_that_another_has_built() {
    let gateway = Gateway::start().await;
    let admin = gateway.with_key(&gateway.key(&["admin", "--admin"]).await);
    let owner = gateway.with_key(&gateway.key(&["owner"]).await);
    let stranger = gateway.with_key(&gateway.key(&["stranger"]).await);
    // If the name fell through to a registry, that would be this closed port.
    let (name, dockerfile) = ("localhost:1/task", "FROM host\nRUN echo ran");
    let id = owner.build(name, dockerfile).await.success().outcome["id"].take();
    let snapshot = owner.get("/v1/snapshots").await.ok()["snapshots"][0]["id"].take();

    let nothing = json!({"images": [], "build_cache": {"steps": 0, "size_bytes": 0}});
    assert_eq!(stranger.get("/v1/images").await.ok(), nothing);
    stranger.post("/v1/sandboxes", json!({"image": name})).await.problem(424, "start_failed");
    stranger.post("/v1/sandboxes", json!({"snapshot": snapshot})).await.problem(404, "not_found");
    for name in [id.as_str().unwrap(), snapshot.as_str().unwrap(), "localhost:1%2Ftask"] {
        stranger.delete(&format!("/v1/images/{name}")).await.problem(404, "not_found");
        assert_eq!(stranger.post("/v2/sandboxes", json!({"templateID": name})).await.status, 404);
    }
    for uses in [format!("FROM {name}"), format!("FROM host\nCOPY --from={name} / /")] {
        stranger.build("copy", &uses).await.failure("backend_refused");
    }
    assert_eq!(
        stranger.post("/v1/images/prune", json!({"unused_for_s": 0, "all": true})).await.ok(),
        nothing
    );
    assert_eq!(stranger.build(name, dockerfile).await.success().output(), ["ran"]);

    assert_eq!(admin.images().await, ["built localhost:1/task:latest"; 2]);
    admin.delete(&format!("/v1/images/{}", id.as_str().unwrap())).await.ok();
    assert_eq!((owner.images().await.len(), stranger.images().await.len()), (0, 1));
}

#[tokio::test]
async fn a_templates_snapshot_goes_only_with_the_template() {
    let gateway = Gateway::start().await;
    gateway.build_template("task", json!([{"type": "RUN", "args": ["true"]}])).await;
    let id = gateway.get("/v1/snapshots").await.ok()["snapshots"][0]["id"].take();
    let refusal = gateway
        .delete(&format!("/v1/snapshots/{}", id.as_str().unwrap()))
        .await
        .problem(409, "conflict");
    assert!(refusal.contains("`task`"), "{refusal}");
    gateway.post("/v2/sandboxes", json!({"templateID": "task"})).await.ok();

    gateway.delete("/v1/images/task").await.ok();
    assert_eq!(gateway.get("/v1/snapshots").await.ok()["snapshots"], json!([]));
}

#[tokio::test]
async fn pruning_goes_by_age_and_spares_what_is_in_use() {
    let gateway = Gateway::start().await;
    gateway.build("used", "FROM host\nRUN echo kept >/file").await.success();
    gateway.build("unused", "FROM host\nRUN head -c 3M /dev/urandom >/file").await.success();
    let sandbox = gateway.sandbox_with(json!({"image": "used"})).await;
    sandbox.post("/snapshots", json!({})).await.ok();
    let listed = gateway.get("/v1/images").await.ok();
    let [snapshot, used, unused] = &listed["images"].as_array().unwrap()[..] else {
        panic!("{listed}")
    };
    assert_eq!(
        [&snapshot["kind"], &used["in_use"], &unused["in_use"]],
        [&json!("snapshot"), &json!(true), &json!(false)]
    );
    assert!((3 << 20..4 << 20).contains(&unused["size_bytes"].as_u64().unwrap()), "{unused}");

    let prune = async |body| {
        let removed = gateway.post("/v1/images/prune", body).await.ok();
        (
            removed["images"].as_array().unwrap().len(),
            removed["build_cache"]["steps"].as_u64().unwrap(),
        )
    };
    assert_eq!(prune(json!({"all": true})).await, (0, 0));
    assert_eq!(prune(json!({"unused_for_s": 0})).await, (0, 2));
    assert_eq!(prune(json!({"unused_for_s": 0, "all": true})).await, (2, 0));
    assert_eq!(gateway.images().await, ["built used:latest"]);
    assert_eq!(sandbox.sh("cat /file").await, "kept");

    sandbox.stop().await;
    assert_eq!(prune(json!({"unused_for_s": 0, "all": true})).await, (1, 0));
    // Only the layer of `host` stays.
    let layers = || fs::read_dir(gateway.data_dir().join("local/layers")).unwrap().count();
    eventually("the disk is free", async || layers() == 1).await;
}
