//! `kill -9` after a backend has begun a snapshot, and before the gateway has recorded it as finished.

use std::{fs, sync::atomic::Ordering::Relaxed, time::Duration};

use reqwest::Method;
use sandgate_harness::{Gateway, Sandbox, eventually, eventually_within, json};

use crate::{on_e2b, on_local};

const REMOVED_WITHIN: Duration = Duration::from_secs(90);

/// A finished snapshot is a row without `expires_at`. This makes the write of such a row hang.
const BLOCK_FINISHING: &str = "
    CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(600); END';
    CREATE TRIGGER hang BEFORE INSERT OR UPDATE ON snapshots
        FOR EACH ROW WHEN (NEW.expires_at IS NULL) EXECUTE FUNCTION hang()";
const BLOCKED_WRITES: &str =
    "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";

enum Progress {
    /// The new layer has a folder, and files are being copied into it.
    Copying,
    /// The backend has finished, and the gateway is writing the row.
    Recording,
}

fn begin_snapshot(sandbox: &Sandbox) {
    tokio::spawn(sandbox.request(Method::POST, "/snapshots").json(&json!({})).send());
}

/// How many snapshots and layers the local backend's folder has.
fn stored(gateway: &Gateway) -> [usize; 2] {
    let folder = gateway.data_dir().join("local");
    ["snapshots", "layers"].map(|kind| fs::read_dir(folder.join(kind)).unwrap().count())
}

/// Runs `workload` in a local sandbox, begins a snapshot, and kills the gateway at `kill_when`.
async fn local_snapshot_is_removed(workload: &str, kill_when: Progress) {
    let mut gateway = on_local().start().await;
    let sandbox = gateway.sandbox().await;
    sandbox.sh(workload).await;
    let before = stored(&gateway);
    gateway.execute(BLOCK_FINISHING).await;

    begin_snapshot(&sandbox);
    let has_got_there = async || match kill_when {
        Progress::Copying => stored(&gateway) != before,
        Progress::Recording => {
            gateway.count(&format!("SELECT COUNT(*) {BLOCKED_WRITES}")).await > 0
        }
    };
    eventually("the snapshot got far enough", has_got_there).await;
    gateway.kill();
    gateway.execute(&format!("SELECT pg_terminate_backend(pid) {BLOCKED_WRITES}")).await;
    gateway.execute("DROP TRIGGER hang ON snapshots").await;
    assert_ne!(stored(&gateway), before);

    gateway.restart();
    assert_eq!(gateway.get("/v1/snapshots").await.ok()["snapshots"], json!([]));
    let is_gone = async || stored(&gateway) == before;
    eventually_within(REMOVED_WITHIN, "the snapshot is gone", is_gone).await;
    assert_eq!(sandbox.sh("echo ok").await, "ok");
}

#[tokio::test]
async fn a_local_snapshot_that_was_not_recorded_is_removed() {
    local_snapshot_is_removed("touch /file", Progress::Recording).await;
}

#[tokio::test]
async fn a_half_made_local_snapshot_is_removed() {
    // Copying these files takes long enough for the kill to interrupt it.
    let many_files = "mkdir /many && cd /many && seq 20000 | xargs touch";
    local_snapshot_is_removed(many_files, Progress::Copying).await;
}

#[tokio::test]
async fn an_e2b_snapshot_whose_reply_never_came_is_removed() {
    let (builder, stand_in) = on_e2b().await;
    let mut gateway = builder.start().await;
    let sandbox = gateway.sandbox_with(json!({"image": "template:host"})).await;
    stand_in.proxy.holds_snapshot_replies.store(true, Relaxed);

    begin_snapshot(&sandbox);
    let at_e2b = async || stand_in.upstream.get("/snapshots").await.ok() != json!([]);
    eventually("E2B has the snapshot", at_e2b).await;
    gateway.restart();

    assert_eq!(gateway.get("/v1/snapshots").await.ok()["snapshots"], json!([]));
    eventually_within(REMOVED_WITHIN, "the snapshot is gone", async || !at_e2b().await).await;
    assert_eq!(sandbox.sh("echo ok").await, "ok");
}
