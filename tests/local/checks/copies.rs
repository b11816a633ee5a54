//! Snapshots and forks.

use sandgate_harness::{Gateway, eventually, json};

use super::stored;

pub(crate) async fn a_fork_has_the_files_exactly(gateway: Gateway) {
    let original = gateway.sandbox_with(json!({"env": {"TASK": "7"}})).await;
    let prepare = r#"set -e; mkdir -p /w/shut /w/empty; cd /w
        seq 500000 > data; ln data twin; ln -s nowhere dangling; mkfifo pipe; touch "$(printf 'odd\377\n.')"
        echo secret > shut/file; chmod 0 shut/file shut
        echo tool > tool; chown 1234:5678 tool; chown -h 42 dangling; chmod 6751 tool
        truncate -s 100G holes; echo middle | dd of=holes bs=1M seek=50000 conv=notrunc
        touch -d 2001-02-03 data empty; echo '10.0.0.1 mine' >> /etc/hosts
        rm /etc/environment /usr/bin/yes; rm -r /etc/security; mkdir /etc/security"#;
    let describe = "find /w /etc/security -printf '%p %y %m %U:%G %n %T@ %l\\n' | sort
        cd /w; cksum data shut/file /etc/hosts; stat -c %s holes; echo $TASK
        dd if=holes bs=1M skip=50000 count=1 status=none | head -n 1
        test $(stat -c %b holes) -lt 10000 && test data -ef twin &&
            test ! -e /etc/environment && test ! -e /usr/bin/yes";
    original.sh(prepare).await;
    let expected = original.sh(describe).await;

    let [child] = original.fork().await;
    let [grandchild] = child.fork().await;
    for sandbox in [original, child, grandchild] {
        assert_eq!(sandbox.sh(describe).await, expected);
    }
}

pub(crate) async fn a_snapshot_is_stored_once_and_goes_with_its_last_user(gateway: Gateway) {
    let layers = || stored(&gateway, "layers").len();
    let original = gateway.sandbox().await;
    original.sh("echo state > /file").await;
    let before = layers();
    let snapshot = original.post("/snapshots", json!({})).await.ok()["id"].clone();
    original.stop().await;

    let start = || gateway.sandbox_with(json!({"snapshot": snapshot}));
    let (first, last) = tokio::join!(start(), start());
    gateway.delete(&format!("/v1/snapshots/{}", snapshot.as_str().unwrap())).await.ok();
    first.stop().await;
    assert_eq!(last.sh("cat /file").await, "state");
    assert_eq!(layers(), before + 1);

    last.stop().await;
    assert_eq!(layers(), before);
    eventually("the disk is freed", async || stored(&gateway, "trash").is_empty()).await;
}
