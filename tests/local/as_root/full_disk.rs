//! A data folder whose disk fills up, and has room again.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::{
    harness::{
        Builder, Gateway, Value, eventually, json,
        oci::{Layer, TestImage, write_archive},
    },
    setups,
};

const FULL: &str = "No space left on device";
const TMPFS: &str = "mount -t tmpfs -o size=128m,nr_inodes=30000 none disk";
const EXT4: &str = "truncate -s 160M image; mkfs.ext4 -q -b 4096 image; mount -o loop image disk";

struct Disk(TempDir);

impl Disk {
    fn mount(script: &str) -> Self {
        let disk = Self(TempDir::new().unwrap());
        disk.sh(&format!("mkdir disk; {script}; mkdir disk/ballast"));
        disk
    }

    fn sh(&self, script: &str) {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&self.0).output();
        assert!(output.as_ref().unwrap().status.success(), "{script}: {output:?}");
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("disk").join(name)
    }

    fn builder(&self) -> Builder {
        setups::root().env("SANDGATE_DATA_DIR", self.path("data").to_str().unwrap())
    }

    /// How many entries a folder of the local backend has.
    fn count(&self, folder: &str) -> usize {
        fs::read_dir(self.path("data/local").join(folder)).unwrap().count()
    }

    async fn settle(&self) {
        let is_tidy = async || self.count("trash") + self.count("images/scratch") == 0;
        eventually("nothing is left over", is_tidy).await;
    }

    fn make_room(&self) {
        fs::remove_dir_all(self.path("ballast")).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(self.path("")).status().unwrap();
    }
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
    let gateway = disk.builder().start().await;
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
    disk.settle().await;
    let layers = disk.count("layers");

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
    assert_eq!(sandbox.sh("cat /file").await, "old");
    assert_eq!(sandbox.run_in("main", "echo $A").await.success(), "kept");

    let restart = tokio::spawn({
        let (client, body) = (kept.client.clone(), named());
        async move { client.post("/apis/envs/sandbox/v1/restart", body).await.json() }
    });
    let waits_for_room = async || kept.status().await.to_string().contains(FULL);
    eventually("the restart waits for room", waits_for_room).await;
    assert_eq!(doomed.stop().await["state"], "stopped");

    disk.make_room();
    assert_eq!(restart.await.unwrap()["status"], "Success");
    eventually("it runs again", async || kept.status().await["state"] == "running").await;
    assert_eq!(kept.sh("cat /file").await, "kept");
    disk.settle().await;
    assert_eq!((disk.count("layers"), disk.count("images/imported")), (layers, 0));
    assert_eq!(disk.count("snapshots"), 1, "only the image `host`");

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
    let gateway = disk.builder().start().await;
    let sandbox = gateway.sandbox().await;
    sandbox.sh("head -c 80M /dev/zero >/large").await;
    let layers = disk.count("layers");
    let reply = sandbox.post("/snapshots", json!({})).await;
    assert!(reply.text().contains(FULL), "{reply:?}");
    disk.settle().await;

    let archive = gateway.folder().join("task.tar");
    let large = TestImage::of([Layer::new().file("large", vec![0; 50 << 20])]);
    write_archive(&archive, "localhost/task:1", &[large]);
    let complaint = gateway.cli(&["images", "import"]).arg(archive).output().unwrap();
    assert!(String::from_utf8_lossy(&complaint.stderr).contains(FULL), "{complaint:?}");
    disk.settle().await;

    assert_eq!((disk.count("layers"), disk.count("images/layers")), (layers, 0));
    sandbox.sh("head -c 10M /dev/zero >/more").await;
}

#[tokio::test]
async fn a_sandbox_that_has_filled_the_databases_disk_can_be_stopped() {
    let disk = Disk::mount(EXT4);
    let gateway = disk.builder().env("SANDGATE_DATABASE_URL", "").start().await;
    // The harness looks for the database there.
    symlink(disk.path("data/sandgate.db"), gateway.folder().join("sandgate.db")).unwrap();
    let log = || fs::metadata(disk.path("data/sandgate.db-wal")).unwrap();
    eventually("room is set aside", async || log().blocks() * 512 >= 16 << 20).await;

    let sandbox = gateway.sandbox().await;
    assert!(sandbox.run("cat /dev/zero >/large").await.stderr.contains(FULL));
    use_up_blocks(&disk.path("ballast"));
    assert_eq!(sandbox.stop().await["state"], "stopped");
    assert_eq!(gateway.sandbox().await.sh("echo ok").await, "ok");
}
