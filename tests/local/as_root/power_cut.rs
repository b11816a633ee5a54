//! What was acknowledged is on the disk. A copy of a loop device's image is what a power cut would leave.

use sandgate_harness::{
    Disk, Gateway, eventually, json,
    oci::{Layer, TestImage, write_archive},
};

use super::setups;

/// Without the long interval, ext4 might write on its own in time.
const MOUNT: &str =
    "truncate -s 512M image; mkfs.ext4 -q image; mount -o loop,commit=600 image disk";
const WRITE: &str = "mkdir /work; echo saved >/work/file";

/// The gateway's database is on another disk, and keeps all.
fn cut_power(gateway: &mut Gateway, disk: &Disk) {
    disk.sh("cp --sparse=always image left");
    gateway.kill();
    disk.sh("umount --lazy disk; rm image; mv left image; mount -o loop,commit=600 image disk");
    gateway.restart();
}

#[tokio::test]
async fn an_import_a_snapshot_and_a_kept_sandbox_outlast_a_power_cut() {
    let disk = Disk::mount(MOUNT);
    let mut gateway = disk.apply_to(setups::root()).start().await;
    let archive = gateway.folder().join("task.tar");
    write_archive(&archive, "localhost/task:1", &[TestImage::of([Layer::system()])]);
    assert!(gateway.cli(&["images", "import"]).arg(archive).output().unwrap().status.success());
    cut_power(&mut gateway, &disk);

    // A fork's files are not flushed, and the snapshot is built on them.
    let original =
        gateway.sandbox_with(json!({"image": "localhost/task:1", "pull": "never"})).await;
    original.write("/work/file", "saved").await.ok();
    let fork = gateway.attach(&original.post("/fork", json!({})).await.ok()["sandboxes"][0]["id"]);
    fork.write("/work/later", "too").await.ok();
    let snapshot = fork.post("/snapshots", json!({})).await.ok()["id"].clone();
    tokio::join!(original.stop(), fork.stop());
    cut_power(&mut gateway, &disk);
    let restored = gateway.sandbox_with(json!({"snapshot": snapshot})).await;
    assert_eq!(
        restored.read("/work/file").await.text() + &restored.read("/work/later").await.text(),
        "savedtoo"
    );
    restored.stop().await;

    let rock = async |gateway: &Gateway, route: &str, body| {
        gateway.post(&format!("/apis/envs/sandbox/v1/{route}"), body).await.json()
    };
    let started =
        rock(&gateway, "start", json!({"image": "host", "auto_delete_seconds": 600})).await;
    let kept = gateway.attach(&started["result"]["sandbox_id"]);
    kept.sh(WRITE).await;
    rock(&gateway, "stop", json!({"sandbox_id": kept.id})).await;
    cut_power(&mut gateway, &disk);
    rock(&gateway, "restart", json!({"sandbox_id": kept.id})).await;
    eventually("it runs again", async || kept.status().await["state"] == "running").await;
    assert_eq!(kept.sh("cat /work/file").await, "saved");
    for route in ["stop", "delete"] {
        rock(&gateway, route, json!({"sandbox_id": kept.id})).await;
    }
}
