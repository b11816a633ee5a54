//! Limits on a sandbox as a whole, and between sandboxes.

use std::{fs, process::Command};

use sandgate_harness::{eventually, json};

use super::setups;
use crate::checks::agent_of;

#[tokio::test]
async fn memory_is_limited_in_total_and_the_agent_survives() {
    let gateway = setups::root().start().await;
    let sandbox = gateway.sandbox_with(json!({"memory": "64M"})).await;
    let one_large = sandbox.run("dd if=/dev/zero of=/dev/null count=1 bs=256M").await;
    assert_eq!(one_large.ended, "out_of_memory");

    // Each is smaller than the agent, and holds its buffer until it is killed.
    let crowd = "for _ in $(seq 100); do dd if=/dev/zero count=1 bs=1M | sleep 600 & done; wait";
    assert_ne!(sandbox.exec(json!({"command": crowd, "timeout_s": 3})).await.ended, "exited");
    let shared = sandbox.run("head -c 128M /dev/zero > /dev/shm/fill").await;
    assert_ne!(shared.exit_code, Some(0));
    assert_eq!(sandbox.sh("echo alive").await, "alive");
}

#[tokio::test]
async fn processes_are_limited_with_and_without_a_cgroup() {
    let count = "import subprocess\nchildren = []\ntry:\n    for _ in range(100):\n        \
        children.append(subprocess.Popen(['sleep', '600']))\nexcept BlockingIOError:\n    \
        print(len(children))\nfor child in children: child.kill(); child.wait()";
    for builder in [setups::root(), setups::user_with_one_id()] {
        let gateway = builder.config("max_processes = 40").start().await;
        for sandbox in [gateway.sandbox().await, gateway.sandbox().await] {
            sandbox.write("/count.py", count).await.ok();
            let started: u32 = sandbox.sh("python3 /count.py").await.parse().unwrap();
            assert!((30..40).contains(&started), "{started}");
        }
    }
}

#[tokio::test]
async fn cpu_is_limited() {
    let gateway = setups::root().start().await;
    let sandbox = gateway.sandbox_with(json!({"cpus": 0.1})).await;
    // A busy machine only makes this take longer.
    let spin = "import time\nbegan, until = time.monotonic(), time.process_time() + 0.2\n\
        while time.process_time() < until: pass\nprint(time.monotonic() - began)";
    sandbox.write("/spin.py", spin).await.ok();
    let seconds: f64 = sandbox.sh("python3 /spin.py").await.parse().unwrap();
    assert!(seconds > 1.2, "{seconds}");
}

#[tokio::test]
async fn a_stop_removes_the_cgroups() {
    let gateway = setups::root().start().await;
    let sandbox = gateway.sandbox().await;
    let cgroups = || {
        let name = format!("{}-*", sandbox.id);
        Command::new("find").args(["/sys/fs/cgroup", "-name", &name]).output().unwrap().stdout
    };
    let own = fs::read_to_string(format!("/proc/{}/cgroup", agent_of(&gateway, &sandbox))).unwrap();
    assert!(own.contains(&sandbox.id) && !cgroups().is_empty(), "{own}");
    sandbox.stop().await;
    assert!(cgroups().is_empty());
}

#[tokio::test]
async fn a_port_belongs_to_one_sandbox() {
    let gateway = setups::root().start().await;
    let (server, other) = tokio::join!(gateway.sandbox(), gateway.sandbox());
    let listen = "import socket, time; s = socket.create_server(('', 8080)); time.sleep(600)";
    server.sh(&format!("python3 -c \"{listen}\" &")).await;
    let knock = "bash -c ': </dev/tcp/127.0.0.1/8080'";
    eventually("it listens", async || server.run(knock).await.exit_code == Some(0)).await;
    assert!(other.run(knock).await.stderr.contains("Connection refused"));
}
