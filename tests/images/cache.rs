//! What the cache keeps, and what it lets go.

use std::fs;

use sandgate_harness::{
    Gateway, eventually, json,
    oci::{Layer, TestImage},
};

use crate::{cached, failure, name_in, named, registry::Registry};

/// Takes 20 MiB beyond the layer that all share, which has less.
fn heavy(name: &str) -> TestImage {
    TestImage::of([Layer::system(), Layer::new().file("name", name).file("big", vec![0; 20 << 20])])
}

async fn gateway_with(settings: &str) -> Gateway {
    Gateway::builder().config(&format!("images = {{ {settings} }}")).start().await
}

async fn use_once(gateway: &Gateway, image: &str) {
    gateway.sandbox_with(json!({"image": image})).await.stop().await;
}

async fn is_cached(gateway: &Gateway, image: &str) -> bool {
    gateway.post("/v1/sandboxes", json!({"image": image, "pull": "never"})).await.status < 300
}

async fn settles_at(gateway: &Gateway, records: usize) {
    let state = || (cached(gateway, "records"), cached(gateway, "scratch"));
    eventually("eviction is over", async || state() == (records, 0)).await;
}

#[tokio::test]
async fn the_least_recently_used_image_goes_first() {
    let (gateway, registry) = (gateway_with("cache_size = '59M'").await, Registry::public().await);
    let [a, b, c] = ["a", "b", "c"].map(|name| registry.push(&format!("{name}:1"), heavy(name)));
    for image in [&a, &b, &a, &c] {
        use_once(&gateway, image).await;
    }
    settles_at(&gateway, 2).await;
    // Each image has two names: its tag and its digest.
    assert_eq!((cached(&gateway, "layers"), cached(&gateway, "names")), (3, 4));
    assert!(!is_cached(&gateway, &b).await);
    assert!(is_cached(&gateway, &a).await && is_cached(&gateway, &c).await);
}

#[tokio::test]
async fn what_a_sandbox_a_snapshot_or_an_import_needs_is_never_evicted() {
    let (mut gateway, registry) = (gateway_with("cache_size = 1").await, Registry::public().await);
    let [running, saved, unused] =
        ["running", "saved", "unused"].map(|name| registry.push(name, named(name)));
    let imported = named("imported").load(&gateway);
    let sandbox = gateway.sandbox_with(json!({"image": running})).await;
    let source = gateway.sandbox_with(json!({"image": saved})).await;
    let snapshot = source.post("/snapshots", json!({})).await.ok()["id"].clone();
    source.stop().await;
    use_once(&gateway, &unused).await;
    drop(registry);

    gateway.restart();
    settles_at(&gateway, 3).await;
    assert!(!is_cached(&gateway, &unused).await);
    assert_eq!(sandbox.sh("cat /name").await, "running");
    assert_eq!(name_in(&gateway, json!({"snapshot": snapshot})).await, "saved");
    assert_eq!(name_in(&gateway, json!({"image": imported})).await, "imported");
}

#[tokio::test]
async fn an_image_that_expands_past_the_limit_is_refused() {
    let (gateway, registry) = (gateway_with("max_size = '16M'").await, Registry::public().await);
    let empty_files = (0..5000).fold(Layer::new(), |layer, n| layer.file(&n.to_string(), ""));
    for (name, image) in [("zeroes", heavy("zeroes")), ("files", TestImage::of([empty_files]))] {
        let cause = failure(&gateway, json!({"image": registry.push(name, image)})).await;
        assert!(cause.contains("more than 16Mi") && cause.contains("max_size"), "{cause}");
    }
    settles_at(&gateway, 2).await;
}

#[tokio::test]
async fn what_a_killed_pull_left_behind_is_removed() {
    let mut gateway = Gateway::start().await;
    fs::create_dir_all(gateway.data_dir().join("local/images/scratch/crashed/files")).unwrap();
    gateway.restart();
    settles_at(&gateway, 0).await;
}

#[tokio::test]
async fn pulled_images_are_listed_for_who_may_start_them_and_go_unless_in_use() {
    let (public, private) = (Registry::public().await, Registry::private().await);
    let (shared, own) = (public.push("shared:1", named("a")), private.push("own:1", named("b")));
    let gateway = Gateway::builder()
        .config("[backends.test.images]\nprivate_registries = ['127.0.0.1:*']")
        .start()
        .await;
    let admin = gateway.with_key(&gateway.key(&["admin", "--admin"]).await);
    let owner = gateway.with_key(&gateway.key(&["owner"]).await);
    let stranger = gateway.with_key(&gateway.key(&["stranger"]).await);
    let sandbox =
        owner.sandbox_with(json!({"image": own, "registry_login": crate::registry::login()})).await;
    owner.sandbox_with(json!({"image": shared})).await.stop().await;
    assert_eq!(stranger.images().await, [format!("pulled {shared}")]);
    assert_eq!(admin.get("/v1/images").await.ok()["images"][1]["owner"], "owner");

    let path = |name: &str| format!("/v1/images/{}", name.replace('/', "%2F"));
    stranger.delete(&path(&own)).await.problem(404, "not_found");
    owner.delete(&path(&shared)).await.problem(403, "admin_only");
    owner.delete(&path(&own)).await.problem(409, "conflict");
    admin.post("/v1/images/prune", json!({"unused_for_s": 0})).await.ok();
    assert_eq!(admin.images().await, [format!("pulled {own}")]);
    assert_eq!(sandbox.sh("cat /name").await, "b");

    sandbox.stop().await;
    owner.delete(&path(&own)).await.ok();
    assert_eq!(["records", "layers", "names", "labels"].map(|part| cached(&gateway, part)), [0; 4]);
}
