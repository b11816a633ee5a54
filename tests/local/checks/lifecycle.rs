//! Pausing and ending.

use std::{fs, path::Path, time::Duration};

use rustix::process::{Pid, Signal, kill_process};
use sandgate_harness::{Client, Gateway, eventually, json};

use super::{agent_of, folder_of, stored};

pub(crate) async fn a_pause_stops_every_process_and_outlives_the_gateway(mut gateway: Gateway) {
    let sandbox = gateway.sandbox().await;
    let ticker = "setsid sh -c 'while :; do echo >> /ticks; sleep 0.01; done' &";
    sandbox.run_in("main", &format!("A=kept; touch /ticks; {ticker}")).await.success();
    let ticks = folder_of(&gateway, &sandbox).join("changes/0/ticks");
    let count = || fs::metadata(&ticks).unwrap().len();
    eventually("it ticks", async || count() > 0).await;

    assert_eq!(sandbox.post("/pause", json!({})).await.ok()["state"], "paused");
    gateway.restart();
    let sandbox = Client::new(&gateway.url).attach(&json!(sandbox.id));
    let at_pause = count();
    sandbox.post("/snapshots", json!({})).await.ok();
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert_eq!(count(), at_pause);

    sandbox.post("/resume", json!({})).await.ok();
    eventually("it ticks again", async || count() > at_pause).await;
    assert_eq!(sandbox.run_in("main", "echo $A").await.success(), "kept");
}

pub(crate) async fn a_restart_keeps_the_files_and_no_process(gateway: Gateway) {
    let rock = async |route: &str, body| {
        let reply = gateway.post(&format!("/apis/envs/sandbox/v1/{route}"), body).await.ok();
        assert_eq!(reply["status"], "Success", "{reply}");
        reply["result"].clone()
    };
    let started = rock("start", json!({"image": "host", "auto_delete_seconds": 600})).await;
    let sandbox = gateway.attach(&started["sandbox_id"]);
    let named = || json!({"sandbox_id": sandbox.id});
    sandbox.sh("rm /usr/bin/yes; echo '10.0.0.1 mine' >> /etc/hosts").await;

    for (round, paused) in [("1", false), ("2", true)] {
        sandbox.sh("echo >> /rounds; setsid sleep 7654 &").await;
        if paused {
            sandbox.post("/pause", json!({})).await.ok();
        }
        rock("stop", named()).await;
        rock("restart", named()).await;
        assert_eq!(sandbox.sh("wc -l < /rounds").await, round);
        assert!(!sandbox.sh("cat /proc/[0-9]*/cmdline").await.contains("7654"));
        sandbox.sh("test ! -e /usr/bin/yes && grep mine /etc/hosts").await;
    }
    rock("stop", named()).await;
    rock("delete", named()).await;
    assert!(!folder_of(&gateway, &sandbox).exists());
}

pub(crate) async fn a_stop_leaves_no_process_and_no_file(gateway: Gateway) {
    let sandbox = gateway.sandbox().await;
    let deep =
        "part=$(printf 'd/%.0s' $(seq 1000)); for _ in 1 2 3; do mkdir -p $part; cd -P $part; done";
    sandbox
        .sh(&format!("mkdir -p /locked/in; chown -R 99 /locked; chmod -R 0 /locked; {deep}"))
        .await;
    sandbox.sh("setsid sleep 600 &").await;
    let agent = agent_of(&gateway, &sandbox);

    sandbox.post("/pause", json!({})).await.ok();
    sandbox.stop().await;
    assert!(!folder_of(&gateway, &sandbox).exists());
    // The kernel ends the first process of a PID namespace last.
    eventually("the agent is gone", async || !Path::new(&format!("/proc/{agent}")).exists()).await;
    eventually("the files are gone", async || stored(&gateway, "trash").is_empty()).await;
}

pub(crate) async fn a_sandbox_killed_from_outside_is_reported_lost(gateway: Gateway) {
    let sandbox = gateway.sandbox().await;
    kill_process(Pid::from_raw(agent_of(&gateway, &sandbox)).unwrap(), Signal::KILL).unwrap();
    let reply = sandbox.post("/exec", json!({"command": "true"})).await;
    assert!(reply.status >= 400, "{reply:?}");
    assert_eq!(sandbox.ended().await["end_reason"], "backend_lost");
}
