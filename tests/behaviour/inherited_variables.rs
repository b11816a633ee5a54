//! A copy of a sandbox has the original's variables, whatever the workload did to the sandbox agent's files.

use std::time::Duration;

use sandgate_harness::{Gateway, Sandbox, json, within};

use crate::capabilities::{pause_or_refusal, snapshot_or_refusal};

async fn assert_variables(sandbox: &Sandbox, which: &str) {
    assert_eq!(sandbox.sh("echo X=$X Y=$Y").await, "X=caller Y=operator", "in {which}");
}

/// Runs `workload` in a sandbox, and then checks each kind of copy.
async fn copies_have_the_variables_after(workload: &str) {
    let defaults = "[sandboxes]\nenv = { X = 'operator', Y = 'operator' }";
    let gateway = Gateway::builder().config(defaults).start().await;
    let original = gateway.sandbox_with(json!({"env": {"X": "caller"}})).await;
    let Some(_) = snapshot_or_refusal(&original).await else { return };
    original.sh(workload).await;

    within(Duration::from_secs(120), "the copies start", async {
        let [child] = original.fork().await;
        assert_variables(&child, "a fork").await;
        child.sh(workload).await;
        let [grandchild] = child.fork().await;
        assert_variables(&grandchild, "a fork of a fork").await;
        tokio::join!(child.stop(), grandchild.stop());

        let snapshot = original.post("/snapshots", json!({})).await.ok();
        let restored = gateway.sandbox_with(json!({"snapshot": snapshot["id"]})).await;
        assert_variables(&restored, "a start from a snapshot").await;
        restored.stop().await;

        let Some(_) = pause_or_refusal(&original).await else { return };
        original.post("/pause", json!({})).await.ok();
        if sandgate_harness::backend() == "e2b" {
            let refusal = original.post("/fork", json!({})).await;
            assert!(refusal.json()["detail"].as_str().unwrap().contains("resume it first"));
            return;
        }
        let [of_paused] = original.fork().await;
        assert_variables(&of_paused, "a fork of a paused sandbox").await;
    })
    .await;
}

#[tokio::test]
async fn the_callers_variables_override_the_operators_in_a_copy() {
    copies_have_the_variables_after("true").await;
}

#[tokio::test]
async fn variables_survive_the_removal_of_the_agents_folder() {
    copies_have_the_variables_after("rm -rf /.sandgate").await;
}

#[tokio::test]
async fn variables_survive_fifos_in_the_agents_folder() {
    let workload =
        "mkdir -p /.sandgate && cd /.sandgate && rm -f env env.new && mkfifo env env.new";
    copies_have_the_variables_after(workload).await;
}

#[tokio::test]
async fn variables_survive_a_file_in_place_of_the_agents_folder() {
    copies_have_the_variables_after("rm -rf /.sandgate && echo text >/.sandgate").await;
}
