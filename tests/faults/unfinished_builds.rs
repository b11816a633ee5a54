//! `kill -9` at many points of a build.

use std::{fs, time::Duration};

use sandgate_harness::{eventually_within, json, oci::Layer};

use crate::on_local;

const KILLS: u32 = 16;
/// A build's sandbox ends a minute after its last call.
const REMOVED_WITHIN: Duration = Duration::from_secs(150);

fn dockerfile(round: u32) -> String {
    format!(
        "FROM host AS a\nRUN echo {round} >/n\nFROM host\nCOPY --from=a /n /n\nRUN seq 500 | xargs touch"
    )
}

#[tokio::test]
async fn a_killed_build_leaves_only_what_can_be_listed_and_pruned() {
    let mut gateway = on_local().start().await;
    let began = tokio::time::Instant::now();
    gateway.build("whole", &dockerfile(KILLS)).await.success();
    let build_time = began.elapsed();
    for round in 0..KILLS {
        let request = gateway.build_request("task", &dockerfile(round), Layer::new());
        tokio::spawn(async { request.send().await?.bytes().await });
        tokio::time::sleep(build_time * round / KILLS).await;
        gateway.restart();
    }
    // This waits until the dead build's claims have lapsed.
    gateway.build("task", &dockerfile(KILLS / 2)).await.success();
    let sandbox = gateway.sandbox_with(json!({"image": "task"})).await;
    assert_eq!(sandbox.sh("cat /n; ls /500").await, format!("{}\n/500", KILLS / 2));
    sandbox.stop().await;

    let count = |part| fs::read_dir(gateway.data_dir().join("local").join(part)).unwrap().count();
    eventually_within(REMOVED_WITHIN, "only the image `host` is left", async || {
        tokio::time::sleep(Duration::from_secs(1)).await;
        gateway.post("/v1/images/prune", json!({"unused_for_s": 0, "all": true})).await.ok();
        let rows = "SELECT (SELECT COUNT(*) FROM snapshots) + (SELECT COUNT(*) FROM build_cache)";
        gateway.count(rows).await == 0
            && gateway.local_machines().is_empty()
            && ["snapshots", "layers", "drafts"].map(count) == [1, 1, 0]
    })
    .await;
}
