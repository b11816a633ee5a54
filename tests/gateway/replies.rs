//! Large replies are bounded like large requests.

use std::fs;

use futures::future::join_all;
use reqwest::Method;
use sandgate_harness::{Gateway, Value, eventually, json};

const MIB: usize = 1 << 20;

fn peak_mib(gateway: &Gateway) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", gateway.pid())).unwrap();
    let kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    kib.parse::<usize>().unwrap() >> 10
}

#[tokio::test]
async fn replies_that_nobody_reads_stay_within_the_memory_and_hold_up_no_other_call() {
    let gateway = Gateway::builder().config("[limits]\nmax_body_memory = '128Mi'").start().await;
    let client = gateway.with_key(&gateway.key(&["greedy"]).await);
    let others = gateway.with_key(&gateway.key(&["other"]).await).sandbox().await;
    let sandbox = client.sandbox_with(json!({"memory": "16Gi"})).await;
    let before = peak_mib(&gateway);

    // As JSON, each of these takes 96 MiB.
    let print = "head -c 8M /dev/zero; head -c 8M /dev/zero >&2; echo >>/tmp/ran";
    let rock = |route| client.request(Method::POST, &format!("/apis/envs/sandbox/v1/{route}"));
    let (session, failing) = (|index| format!("bash-{index}"), format!("{print}; false"));
    let calls = (0..15).map(|index| match index % 4 {
        0 => sandbox.request(Method::POST, "/exec").json(&json!({"command": print})),
        1 => sandbox
            .request(Method::POST, "/steps")
            .json(&json!({"actions": [{"exec": {"command": print}}]})),
        2 => rock("execute").json(&json!({"sandbox_id": sandbox.id, "command": print})),
        _ => rock("run_in_session").json(
            &json!({"sandbox_id": sandbox.id, "session": session(index), "command": failing}),
        ),
    });
    let unread = Vec::from_iter(calls.map(|call| tokio::spawn(call.send())));
    eventually("all have run", async || {
        sandbox.sh("touch /tmp/ran; wc -l </tmp/ran").await == "15"
    })
    .await;
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert_eq!(others.sh("yes | head -c 1M").await.len(), MIB - 1);
    assert_eq!(sandbox.sh("yes | head -c 1M").await.len(), MIB - 1);
    assert!(peak_mib(&gateway) < before + 128, "{before} MiB, then {}", peak_mib(&gateway));

    // One that has waited for its turn is whole. The others hang up.
    let read = async |(index, reply): (
        usize,
        tokio::task::JoinHandle<reqwest::Result<reqwest::Response>>,
    )| {
        if index != 12 {
            return reply.abort();
        }
        let reply: Value = reply.await.unwrap().unwrap().json().await.unwrap();
        assert!(reply["stdout"] == "\0".repeat(8 * MIB) && reply["stderr"] == reply["stdout"]);
    };
    join_all(unread.into_iter().enumerate().map(read)).await;
}
