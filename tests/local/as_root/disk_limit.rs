//! A sandbox's `disk`, under each kind of gateway.

use sandgate_harness::{Builder, Disk, Sandbox, eventually, json};

use super::setups;

async fn used_mib(sandbox: &Sandbox) -> u64 {
    sandbox.get("/statistics").await.ok()["disk_used_bytes"].as_u64().unwrap() >> 20
}

async fn the_limit_holds(builder: Builder) {
    let disk = Disk::ext4("2G");
    let gateway = disk.apply_to(builder).start().await;
    let neighbour = gateway.sandbox().await;
    let sandbox = gateway.sandbox_with(json!({"disk": "50M"})).await;
    assert_eq!(sandbox.status().await["disk_bytes"], 50 << 20);
    assert_eq!(sandbox.get("/statistics").await.ok()["disk_total_bytes"], 50 << 20);
    let server = sandbox.sh("sleep 600 >/dev/null 2>&1 & echo $!").await;

    let flood = sandbox.run_in("main", "A=kept; yes >/log").await;
    assert_eq!((&*flood.ended, flood.exit_code), ("out_of_disk", Some(153)), "{flood:?}");
    // The limit is checked every few milliseconds, and a busy machine is late.
    let used = used_mib(&sandbox).await;
    assert!((50..250).contains(&used), "{used} MiB");
    assert_eq!(neighbour.sh("echo small >/file; cat /file").await, "small");
    assert_eq!(used_mib(&neighbour).await, 0);
    sandbox.write("/more", "x").await.problem(507, "disk_full");
    assert_eq!(sandbox.run("head -c 1M /dev/zero >/more").await.ended, "out_of_disk");

    assert_eq!(
        sandbox.run_in("main", &format!("kill -0 {server} && rm /log && echo $A")).await.success(),
        "kept"
    );
    sandbox
        .run_in("main", "head -c 40M /dev/zero >/more && truncate -s 1T /sparse")
        .await
        .success();
    assert_eq!(used_mib(&sandbox).await, 40);

    let allocate =
        "rm /more; fallocate -l 30M /a && fallocate -l 30M /a && fallocate -l 60M /dev/shm/a";
    sandbox.sh(allocate).await;
    for too_much in
        ["fallocate -l 1G /b", "for name in $(seq 100); do fallocate -l 15M /$name || exit; done"]
    {
        assert!(sandbox.run(too_much).await.stderr.contains("No space left"), "{too_much}");
    }
    assert_eq!(used_mib(&sandbox).await, 45);

    for hidden in [
        "exec 3>/gone; rm /gone; exec yes >&3",
        "mkdir -p /closed; cd /closed; exec 3>log; chmod 0 .; exec yes >&3",
        "mkdir /many; i=0; while :; do i=$((i + 1)); head -c 60K /dev/zero >/many/$i; done",
        "exec sh -c 'while :; do ulimit -f unlimited; head -c 1M /dev/zero >>/raised; done'",
    ] {
        let sandbox = gateway.sandbox_with(json!({"disk": "20M"})).await;
        let stopped = sandbox.exec(json!({"command": hidden, "timeout_s": 60})).await;
        assert!(matches!(stopped.exit_code, Some(137 | 153)), "{hidden}: {stopped:?}");
        assert!(disk.free_mib() > 1200, "{hidden}");
        sandbox.stop().await;
    }
}

#[tokio::test]
async fn under_root() {
    the_limit_holds(setups::root()).await;
}

#[tokio::test]
async fn with_subordinate_ids() {
    the_limit_holds(setups::user_with_subordinate_ids()).await;
}

#[tokio::test]
async fn with_one_id() {
    the_limit_holds(setups::user_with_one_id()).await;
}

#[tokio::test]
async fn it_holds_on_a_pools_machine_and_without_a_gateway() {
    let disk = Disk::ext4("2G");
    let pool = "[[pools]]\nbackend = 'test'\nimage = 'host'\nsize = 1";
    let mut gateway = disk.apply_to(setups::root()).pools(pool).start().await;
    let running = "SELECT COUNT(*) FROM sandboxes WHERE state = 'running'";
    eventually("the pool is full", async || gateway.count(running).await >= 1).await;
    let sandbox = gateway.sandbox_with(json!({"disk": "20M"})).await;
    assert!(sandbox.status().await.to_string().contains("pooled"));

    sandbox.sh("(sleep 1; yes >/log; echo $? >/dev/shm/status) >/dev/null 2>&1 &").await;
    gateway.kill();
    tokio::time::sleep(std::time::Duration::from_secs(4)).await;
    gateway.restart();
    eventually("it was stopped", async || {
        sandbox.run("cat /dev/shm/status").await.stdout == "153\n"
    })
    .await;
    assert!(disk.free_mib() > 1500);
}
