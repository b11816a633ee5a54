//! What a key may keep without being billed for it.

use futures::future::join_all;
use sandgate_harness::{Gateway, json};

#[tokio::test]
async fn paused_sandboxes_and_snapshots_are_limited_for_each_key() {
    let gateway =
        Gateway::builder().config("[keys.'*']\nmax_paused = 2\nmax_snapshots = 2").start().await;
    let client = gateway.with_key(&gateway.key(&["full"]).await);
    let others = gateway.with_key(&gateway.key(&["other"]).await).sandbox().await;
    let sandboxes = join_all((0..4).map(|_| client.sandbox())).await;

    for (route, setting) in [("/snapshots", "max_snapshots"), ("/pause", "max_paused")] {
        let replies =
            join_all(sandboxes.iter().map(|sandbox| sandbox.post(route, json!({})))).await;
        let refused = Vec::from_iter(replies.iter().filter(|reply| reply.status >= 300));
        assert_eq!(refused.len(), 2, "{replies:?}");
        assert!(refused[0].problem(409, "quota_exceeded").contains(setting));
        others.post(route, json!({})).await.ok();
    }

    let in_state = async |state| {
        client.attach(
            &client.get(&format!("/v1/sandboxes?state={state}")).await.ok()["sandboxes"][0]["id"],
        )
    };
    let (running, paused) = (in_state("running").await, in_state("paused").await);
    running.post("/fork", json!({})).await.ok();
    paused.post("/pause", json!({})).await.ok();
    paused.stop().await;
    running.post("/pause", json!({})).await.ok();
    let snapshot = client.get("/v1/snapshots").await.ok()["snapshots"][0]["id"].take();
    client.delete(&format!("/v1/snapshots/{}", snapshot.as_str().unwrap())).await.ok();
    running.post("/snapshots", json!({})).await.ok();

    let keeping = json!({"image": "host", "auto_delete_seconds": 600});
    assert!(
        client.post("/apis/envs/sandbox/v1/start", keeping).await.text().contains("max_paused")
    );
    let pausing = json!({"templateID": "host", "timeout": 1, "autoPause": true});
    let ended =
        client.attach(&client.post("/sandboxes", pausing).await.ok()["sandboxID"]).ended().await;
    assert!(ended.to_string().contains("max_paused"), "{ended}");
}
