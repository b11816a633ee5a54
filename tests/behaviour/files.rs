//! Reading and writing single files.

use std::io;

use futures::{StreamExt, stream};
use reqwest::{Body, Method};
use sandgate_harness::{Gateway, Reply, eventually, json};
use tokio::sync::oneshot;

#[tokio::test]
async fn files_of_any_size_and_name_come_back_unchanged() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;

    for size in [0, 1, 65_536, 65_537, 300 << 10] {
        let content: Vec<u8> = (0..size).map(|n: u32| (n % 251) as u8).collect();
        let path = format!("/tmp/new folder/é $(x) 'q'\n/-{size}");
        assert_eq!(sandbox.write(&path, content.clone()).await.ok()["bytes"], size);
        assert!(sandbox.read(&path).await.bytes == content, "{size} bytes");
    }

    let digest = sandbox.sh("head -c 67108864 /dev/urandom | tee /tmp/big | sha256sum").await;
    sandbox.write("/tmp/copy", sandbox.read("/tmp/big").await.bytes).await.ok();
    assert_eq!(sandbox.sh("sha256sum </tmp/copy").await, digest);

    sandbox.write("relative", "here").await.ok();
    assert_eq!(sandbox.sh("cat relative").await, "here");
    // It states a size of zero.
    assert!(sandbox.read("/proc/meminfo").await.text().starts_with("MemTotal"));

    for size in [10, 100_000] {
        sandbox.write("/tmp/digits", "0123456789".repeat(size / 10)).await.ok();
        for (range, part) in [("bytes=2-4", "234"), ("bytes=-3", "789")] {
            let request = sandbox.request(Method::GET, "/files?path=/tmp/digits");
            assert_eq!(Reply::to(request.header("Range", range)).await.text(), part);
        }
    }
}

#[tokio::test]
async fn a_write_keeps_mode_owner_and_links() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;

    let describe = async |paths: &str| sandbox.sh(&format!("stat -c '%a %u:%g' {paths}")).await;
    sandbox.sh("cd /tmp; touch real; chown 12:34 real; chmod 4750 real; ln -s real link; ln -s later dangling").await;
    let before = describe("/tmp/real").await;
    sandbox.write("/tmp/link", "1").await.ok();
    sandbox.write("/tmp/dangling", "2").await.ok();
    assert_eq!(describe("/tmp/real").await, before);
    assert_eq!(sandbox.sh("cd /tmp; test -L link -a -L dangling && cat real later").await, "12");

    let request = sandbox.request(Method::PUT, "/files?path=/tmp/a/b/file&user=65534:65534");
    Reply::to(request.body("x")).await.ok();
    let owner = json!({"command": "echo $(id -u):$(id -g)", "user": "65534:65534"});
    let owner = sandbox.exec(owner).await.success().to_owned();
    let expected = format!("755 {owner}\n755 {owner}\n644 {owner}");
    assert_eq!(describe("/tmp/a /tmp/a/b /tmp/a/b/file").await, expected);

    // In a pod this is a mount point, which can't be replaced.
    sandbox.write("/etc/hosts", "127.0.0.1 short\n").await.ok();
    assert_eq!(sandbox.sh("cat /etc/hosts").await, "127.0.0.1 short");
}

#[tokio::test]
async fn what_is_not_a_file_is_refused_by_name() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    sandbox.sh("mkfifo /tmp/fifo; ln -s loop /tmp/loop").await;

    let missing = sandbox.read("/tmp/missing").await;
    assert!(missing.status == 404 && missing.text().contains("/tmp/missing"), "{missing:?}");
    for path in ["/tmp", "/tmp/fifo", "/dev/zero", "/etc/passwd/below", "/tmp/loop"] {
        for reply in [sandbox.read(path).await, sandbox.write(path, "x").await] {
            assert!(reply.status == 422 && reply.text().contains(path), "{path}: {reply:?}");
        }
    }
    assert_eq!(sandbox.write("/tmp/folder/", "x").await.status, 422);
    assert_eq!(sandbox.sh("ls -A /tmp").await, "fifo\nloop");
}

#[tokio::test]
async fn an_upload_that_breaks_off_changes_nothing() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    sandbox.write("/tmp/d/file", "old").await.ok();
    let entries = async || sandbox.sh("ls -A /tmp/d | wc -l").await;

    for path in ["/tmp/d/file", "/tmp/d/new/file"] {
        let (break_off, signal) = oneshot::channel::<()>();
        let failure = stream::once(signal).map(|_| Err(io::Error::other("the client gave up")));
        let body = Body::wrap_stream(stream::iter([Ok(vec![b'x'; 1 << 20])]).chain(failure));
        let upload =
            sandbox.request(Method::PUT, "/files").query(&[("path", path)]).body(body).send();
        let midway = async {
            eventually("the upload is under way", async || entries().await == "2").await;
            assert_eq!(sandbox.read("/tmp/d/file").await.text(), "old");
            drop(break_off);
        };
        assert!(tokio::join!(upload, midway).0.is_err());
        eventually("its draft is gone", async || entries().await == "1").await;
        assert_eq!(sandbox.read("/tmp/d/file").await.text(), "old");
    }
}
