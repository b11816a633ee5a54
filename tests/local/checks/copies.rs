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

/// The workload moves a counter through renamed folders, linked files and new files. At any instant, all
/// of them are within one of each other.
pub(crate) async fn a_busy_sandbox_is_copied_as_it_was_at_one_instant(gateway: Gateway) {
    let original = gateway.sandbox().await;
    // So many files take more than one pass.
    let prepare = "set -e; mkdir -p /w/many /w/0/in /deep; cd /w/many; seq 8000 | xargs touch
        cd /w; echo 0 >a; ln a many/twin; echo kept >0/in/file; ln 0/in/file z
        cd /deep; for i in 1 2 3; do p=$(yes d/ | head -n 1000 | tr -d '\\n'); mkdir -p $p; cd -P $p; done; echo end >f";
    original.sh(prepare).await;
    let work = "cd /w; n=0; while :; do m=$((n + 1)); echo $m >>a; mv $n $m; : >many/n$m; rm -f many/n$n; n=$m; done";
    original.post("/processes", json!({"command": work})).await.ok();
    let observe =
        "set -e; cd /w; test a -ef many/twin; test z -ef [0-9]*/in/file; test $(cat z) = kept
        test $(find /deep -name f -execdir cat {} +) = end
        tail -n 1 a; ls -d [0-9]*; ls many | sed -n 's/^n//p'";
    for _ in 0..3 {
        let [copy] = original.fork().await;
        let seen = copy.sh(observe).await;
        let counts = Vec::from_iter(seen.lines().map(|count| count.parse::<u32>().unwrap()));
        assert!(
            counts.len() >= 3 && counts.iter().all(|count| count.abs_diff(counts[0]) <= 1),
            "{counts:?}"
        );
        copy.stop().await;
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
