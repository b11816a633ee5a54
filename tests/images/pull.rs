//! Getting images from a registry.

use std::fs;

use futures::future::join_all;
use rustix::process::Signal;
use sandgate_harness::{Gateway, eventually, json, oci::TestImage};

use crate::{
    cached, failure, name_in, named,
    registry::{Registry, USER, login},
    run,
};

#[tokio::test]
async fn gzip_zstd_and_dockers_own_format_all_run() {
    let formats = [
        ("--dest-compress-format=gzip", "tar+gzip"),
        ("--dest-compress-format=zstd", "tar+zstd"),
        ("--format=v2s2", "diff.tar.gzip"),
    ];
    let (gateway, registry) = (Gateway::start().await, Registry::public().await);
    for (index, (option, media_type)) in formats.into_iter().enumerate() {
        let image = registry.push_with(&format!("task{index}:1"), &[named(option)], &[option]);
        assert!(registry.manifest(&image)["layers"][1].to_string().contains(media_type));
        assert_eq!(name_in(&gateway, json!({"image": image})).await, option);
    }
}

#[tokio::test]
async fn an_index_yields_the_build_for_this_machine() {
    let (gateway, registry) = (Gateway::start().await, Registry::public().await);
    let foreign = |architecture| TestImage { architecture, ..named("foreign") };
    let image = registry.push_with("both:1", &[foreign("s390x"), named("native")], &[]);
    assert_eq!(name_in(&gateway, json!({"image": image})).await, "native");

    let index = registry.push_with("others:1", &[foreign("s390x"), foreign("ppc64le")], &[]);
    for image in [index, registry.push("other:1", foreign("s390x"))] {
        let cause = failure(&gateway, json!({"image": image})).await;
        assert!(cause.contains("no build for linux/"), "{cause}");
    }
}

#[tokio::test]
async fn a_failed_pull_names_its_cause_and_the_image_host() {
    let (gateway, registry) = (Gateway::start().await, Registry::private().await);
    let image = registry.push("task:1", named("task"));
    let closed = Registry::public().await.name("task:1");
    let wrong = json!({"username": USER, "password": "wrong-password"});
    for (start, expected) in [
        (json!({"image": image}), "denied access"),
        (json!({"image": image, "registry_login": wrong}), "denied access"),
        (json!({"image": registry.name("task:2"), "registry_login": login()}), "no such image"),
        (json!({"image": closed}), "cannot be reached"),
        (json!({"image": registry.name("Task:1")}), "lower case"),
        (json!({"image": image, "pull": "never"}), "not in the cache"),
    ] {
        let cause = failure(&gateway, start).await;
        assert!(cause.contains(expected) && cause.contains("`host`"), "{cause}");
    }
    assert!(!gateway.log().contains("wrong-password"));
}

#[tokio::test]
async fn the_pull_policy_decides_whether_a_moved_tag_is_seen() {
    let (gateway, registry) = (Gateway::start().await, Registry::public().await);
    let image = registry.push("task:1", named("old"));
    assert_eq!(name_in(&gateway, json!({"image": image})).await, "old");
    registry.push("task:1", named("new"));
    assert_eq!(name_in(&gateway, json!({"image": image})).await, "old");
    assert_eq!(name_in(&gateway, json!({"image": image, "pull": "always"})).await, "new");
    drop(registry);
    assert_eq!(name_in(&gateway, json!({"image": image, "pull": "never"})).await, "new");
}

#[tokio::test]
async fn many_starts_share_one_pull_and_images_share_layers() {
    let (gateway, registry) = (Gateway::start().await, Registry::public().await);
    let images = ["a", "b"].map(|name| (name, registry.push(&format!("{name}:1"), named(name))));
    // No pull can end before every start has come.
    registry.signal(Signal::STOP);
    let starts = images.iter().cycle().take(8).map(async |(name, image)| {
        assert_eq!(name_in(&gateway, json!({"image": image})).await, *name);
    });
    let release = async {
        let waiting = "SELECT COUNT(*) FROM sandboxes WHERE state = 'starting'";
        eventually("all starts wait", async || gateway.count(waiting).await == 8).await;
        registry.signal(Signal::CONT);
    };
    tokio::join!(join_all(starts), release);
    // Two configurations, two layers of their own, and the one that they share.
    assert_eq!((registry.downloads("manifests"), registry.downloads("blobs")), (2, 5));
    assert_eq!(cached(&gateway, "layers"), 3);
}

#[tokio::test]
async fn a_pull_outlives_the_start_that_timed_out() {
    let (gateway, registry) = (Gateway::start().await, Registry::public().await);
    let image = registry.push("task:1", named("task"));
    registry.signal(Signal::STOP);
    let reply =
        gateway.post("/v1/sandboxes", json!({"image": image, "startup_timeout_s": 2})).await;
    assert!(reply.text().contains("asking the registry"), "{reply:?}");
    registry.signal(Signal::CONT);
    // A pull links the digest and then the tag.
    eventually("the pull ended", async || cached(&gateway, "names") == 2).await;
    assert_eq!(name_in(&gateway, json!({"image": image, "pull": "never"})).await, "task");
}

#[tokio::test]
async fn a_layer_that_is_not_what_its_digest_says_is_refused() {
    let (gateway, registry) = (Gateway::start().await, Registry::public().await);
    let image = registry.push("task:1", named("task"));
    let layer = registry.layer_file(&image, 1);
    let intact = fs::read(&layer).unwrap();
    fs::copy(registry.layer_file(&registry.push("other:1", named("mask")), 1), &layer).unwrap();
    let cause = failure(&gateway, json!({"image": image})).await;
    assert!(cause.contains("does not match"), "{cause}");

    fs::write(layer, intact).unwrap();
    assert_eq!(name_in(&gateway, json!({"image": image})).await, "task");
}

#[tokio::test]
async fn an_image_pulled_with_credentials_is_for_that_key_alone() {
    let listed = Gateway::builder().config("images.private_registries = ['127.0.0.1:*']");
    let (gateway, registry) = (listed.start().await, Registry::private().await);
    let image = registry.push("task:1", named("secret"));
    let owner = gateway.with_key(&gateway.key(&["owner"]).await);
    let other = gateway.with_key(&gateway.key(&["other"]).await);
    assert_eq!(name_in(&owner, json!({"image": image, "registry_login": login()})).await, "secret");
    assert_eq!(name_in(&owner, json!({"image": image, "pull": "never"})).await, "secret");

    assert!(failure(&other, json!({"image": image})).await.contains("denied access"));
    let cause = failure(&other, json!({"image": image, "pull": "never"})).await;
    assert!(cause.contains("not in the cache"), "{cause}");

    // A registry that lists the same layer, but does not have it.
    let elsewhere = Registry::public().await;
    let lookalike = elsewhere.push("task:1", named("secret"));
    fs::remove_file(elsewhere.layer_file(&lookalike, 1)).unwrap();
    assert!(failure(&other, json!({"image": lookalike})).await.contains("BlobUnknown"));
}

#[tokio::test]
async fn prepare_fetches_ahead_of_a_start() {
    let (gateway, registry) = (Gateway::start().await, Registry::public().await);
    let image = registry.push("task:1", named("task"));
    let list = gateway.folder().join("images.txt");
    fs::write(&list, &image).unwrap();
    run(gateway.cli(&["images", "prepare"]).arg(list));
    drop(registry);
    assert_eq!(name_in(&gateway, json!({"image": image})).await, "task");
}
