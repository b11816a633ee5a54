//! A data folder whose disk fills up, and has room again.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
};

use reqwest::Method;
use sandgate_harness::{
    Disk, Gateway, Reply, Value, eventually, json,
    oci::{Layer, TestImage, write_archive},
};

use super::setups;

const FULL: &str = "No space left on device";
const TMPFS: &str = "mount -t tmpfs -o size=128m,nr_inodes=30000 none disk";
const EXT4: &str = "truncate -s 160M image; mkfs.ext4 -q -b 4096 image; mount -o loop image disk";

/// How many entries a folder of the local backend has.
fn count(disk: &Disk, folder: &str) -> usize {
    fs::read_dir(disk.path("data/local").join(folder)).unwrap().count()
}

async fn settle(disk: &Disk) {
    let is_tidy = async || count(disk, "trash") + count(disk, "images/scratch") == 0;
    eventually("nothing is left over", is_tidy).await;
}

fn use_up_blocks(folder: &Path) {
    let mut file = File::create(folder.join("blocks")).unwrap();
    // A flush gives back what was set aside for bookkeeping.
    for size in [1 << 20, 1 << 12, 1 << 12] {
        while file.write_all(&vec![1; size]).is_ok() {}
        file.sync_all().unwrap();
    }
}

fn use_up_inodes(folder: &Path) {
    (0..).find(|name: &u32| File::create(folder.join(name.to_string())).is_err());
}

async fn rock(gateway: &Gateway, route: &str, body: Value) -> Value {
    gateway.post(&format!("/apis/envs/sandbox/v1/{route}"), body).await.json()
}

async fn everything_says_so_and_works_again(mount: &str, fill: fn(&Path)) {
    let disk = Disk::mount(mount);
    let gateway = disk.apply_to(setups::root()).start().await;
    let archive = gateway.folder().join("task.tar");
    write_archive(&archive, "localhost/task:1", &[TestImage::of([Layer::system()])]);
    let mut import = gateway.cli(&["images", "import", archive.to_str().unwrap()]);

    let (sandbox, doomed) = (gateway.sandbox().await, gateway.sandbox().await);
    sandbox.run_in("main", "A=kept; echo old >/file").await.success();
    let started = rock(&gateway, "start", json!({"image": "host", "auto_delete_seconds": 600}));
    let kept = gateway.attach(&started.await["result"]["sandbox_id"]);
    let named = || json!({"sandbox_id": kept.id});
    kept.sh("echo kept >/file").await;
    rock(&gateway, "stop", named()).await;
    settle(&disk).await;
    let layers = count(&disk, "layers");

    fs::create_dir(disk.path("ballast")).unwrap();
    fill(&disk.path("ballast"));
    let start = json!({"image": "host", "startup_timeout_s": 2});
    let cause = gateway.post("/v1/sandboxes", start).await.problem(424, "start_failed");
    assert!(cause.contains(FULL), "{cause}");
    let complaint = import.output().unwrap();
    assert!(String::from_utf8_lossy(&complaint.stderr).contains(FULL), "{complaint:?}");
    for copy in ["/snapshots", "/fork"] {
        let reply = sandbox.post(copy, json!({})).await;
        assert!(reply.json()["code"] == "no_capacity" && reply.text().contains(FULL), "{reply:?}");
    }
    assert_eq!(sandbox.write("/file", vec![0; 1 << 20]).await.json()["code"], "disk_full");
    assert_eq!(sandbox.read("/file").await.text(), "old\n");
    // These run, but their results could be the full disk's doing.
    let counted = json!({"command": "echo once >>/dev/shm/ran; mkdir /new", "session": "main"});
    let counted = || {
        Reply::to(
            sandbox.request(Method::POST, "/exec").header("Idempotency-Key", "a").json(&counted),
        )
    };
    assert!(
        counted().await.problem(502, "machine_shortage").contains("the machine's disk was full")
    );
    let process =
        sandbox.post("/processes", json!({"command": "sleep 0.5; mkdir /new"})).await.ok();
    let wait = format!("/processes/{}?wait_s=60", process["id"].as_str().unwrap());
    sandbox.get(&wait).await.problem(502, "machine_shortage");

    let restart = tokio::spawn({
        let (client, body) = (kept.client.clone(), named());
        async move { client.post("/apis/envs/sandbox/v1/restart", body).await.json() }
    });
    let waits_for_room = async || kept.status().await.to_string().contains(FULL);
    eventually("the restart waits for room", waits_for_room).await;
    assert_eq!(doomed.stop().await["state"], "stopped");

    fs::remove_dir_all(disk.path("ballast")).unwrap();
    assert_eq!(restart.await.unwrap()["status"], "Success");
    eventually("it runs again", async || kept.status().await["state"] == "running").await;
    assert_eq!(kept.sh("cat /file").await, "kept");
    settle(&disk).await;
    assert_eq!((count(&disk, "layers"), count(&disk, "images/imported")), (layers, 0));
    assert_eq!(count(&disk, "snapshots"), 1, "only the image `host`");

    counted().await.problem(502, "machine_shortage");
    assert_eq!(sandbox.sh("cat /dev/shm/ran").await, "once");
    assert!(import.output().unwrap().status.success());
    gateway.sandbox_with(json!({"image": "localhost/task:1"})).await.sh("true").await;
    sandbox.write("/file", "new").await.ok();
    assert_eq!(sandbox.run_in("main", "echo $A").await.success(), "kept");
    let copy = gateway.attach(&sandbox.post("/fork", json!({})).await.ok()["sandboxes"][0]["id"]);
    assert_eq!(copy.sh("cat /file").await, "new");
    rock(&gateway, "stop", named()).await;
    rock(&gateway, "delete", named()).await;
}

#[tokio::test]
async fn ext4_runs_out_of_blocks() {
    everything_says_so_and_works_again(EXT4, use_up_blocks).await;
}

#[tokio::test]
async fn tmpfs_runs_out_of_blocks() {
    everything_says_so_and_works_again(TMPFS, use_up_blocks).await;
}

#[tokio::test]
async fn tmpfs_runs_out_of_inodes() {
    everything_says_so_and_works_again(TMPFS, use_up_inodes).await;
}

#[tokio::test]
async fn a_snapshot_or_an_import_that_outgrows_the_room_gives_it_all_back() {
    let disk = Disk::mount(TMPFS);
    let gateway = disk.apply_to(setups::root()).start().await;
    let sandbox = gateway.sandbox().await;
    sandbox.sh("head -c 80M /dev/zero >/large").await;
    let layers = count(&disk, "layers");
    let reply = sandbox.post("/snapshots", json!({})).await;
    assert!(reply.text().contains(FULL), "{reply:?}");
    settle(&disk).await;

    let archive = gateway.folder().join("task.tar");
    let large = TestImage::of([Layer::new().file("large", vec![0; 50 << 20])]);
    write_archive(&archive, "localhost/task:1", &[large]);
    let complaint = gateway.cli(&["images", "import"]).arg(archive).output().unwrap();
    assert!(String::from_utf8_lossy(&complaint.stderr).contains(FULL), "{complaint:?}");
    settle(&disk).await;

    assert_eq!((count(&disk, "layers"), count(&disk, "images/layers")), (layers, 0));
    sandbox.sh("head -c 10M /dev/zero >/more").await;
}

#[tokio::test]
async fn a_sandbox_can_be_stopped_while_the_databases_disk_is_full() {
    let disk = Disk::mount(EXT4);
    let gateway = disk.apply_to(setups::root()).env("SANDGATE_DATABASE_URL", "").start().await;
    // The harness looks for the database there.
    symlink(disk.path("data/sandgate.db"), gateway.folder().join("sandgate.db")).unwrap();
    let log = || fs::metadata(disk.path("data/sandgate.db-wal")).unwrap();
    eventually("room is set aside", async || log().blocks() * 512 >= 16 << 20).await;

    let sandbox = gateway.sandbox().await;
    use_up_blocks(&disk.path(""));
    assert_eq!(sandbox.stop().await["state"], "stopped");
    fs::remove_file(disk.path("blocks")).unwrap();
    assert_eq!(gateway.sandbox().await.sh("echo ok").await, "ok");
}
