//! No sandbox decides another's result, on a machine that is too small for all that they ask.

use std::time::Duration;

use futures::future::join_all;
use rustix::process::Signal;
use sandgate_harness::{Gateway, Machine, Reply, Sandbox, eventually, json};

use super::setups;

/// Holds this much until the file `/release` exists, and says when it has begun to.
fn hold(mib: u32) -> String {
    let wait = "open('/held', 'w')\nwhile not os.path.exists('/release'): time.sleep(0.05)";
    format!("python3 -c \"import os, time\nheld = b'x' * ({mib} << 20)\n{wait}\"")
}

async fn until_exists(sandbox: &Sandbox, path: &str) {
    eventually("the file exists", async || sandbox.read(path).await.status == 200).await;
}

fn exec_in_background(sandbox: &Sandbox, command: &str) -> tokio::task::JoinHandle<Reply> {
    let (sandbox, body) = (sandbox.clone(), json!({"command": command}));
    tokio::spawn(async move { sandbox.post("/exec", body).await })
}

async fn several(gateway: &Gateway, count: usize) -> Vec<Sandbox> {
    join_all((0..count).map(|_| gateway.sandbox())).await
}

#[tokio::test]
async fn when_memory_runs_short_the_largest_is_evicted_and_the_others_pass() {
    let machine = Machine::new("1536M", 4000, "1G");
    let gateway = machine.gateway().await;
    let (largest, others) = (gateway.sandbox().await, several(&gateway, 3).await);
    let first = exec_in_background(&largest, &format!("{} || exit 1", hold(700)));
    until_exists(&largest, "/held").await;

    let mut commands = Vec::new();
    for other in &others {
        commands.push(exec_in_background(other, &hold(350)));
        until_exists(other, "/held").await;
    }
    let cause = first.await.unwrap().problem(424, "evicted");
    assert!(cause.contains("machine") && cause.contains("memory"), "{cause}");
    for (other, command) in others.iter().zip(commands) {
        other.write("/release", "").await.ok();
        assert_eq!(command.await.unwrap().ok()["exit_code"], 0);
    }
}

/// The gateway is stopped meanwhile, so that it is the kernel that chooses a process.
async fn crowd_out(gateway: &Gateway, others: &[Sandbox]) {
    for other in others {
        other.sh(&format!("(sleep 2; {}) >/dev/null 2>&1 &", hold(350))).await;
    }
    gateway.signal(Signal::STOP);
    let holding =
        |other: &&Sandbox| crate::checks::folder_of(gateway, other).join("changes/0/held").exists();
    eventually("the others have their memory", async || others.iter().filter(holding).count() == 3)
        .await;
    gateway.signal(Signal::CONT);
}

#[tokio::test]
async fn a_kill_for_the_machines_sake_is_an_error_and_one_at_the_own_limit_a_result() {
    let machine = Machine::new("1536M", 4000, "1G");
    let gateway = machine.gateway().await;
    let sandbox = gateway.sandbox_with(json!({"memory": "900Mi"})).await;
    assert_eq!(sandbox.run(&hold(1000)).await.ended, "out_of_memory");
    tokio::time::sleep(Duration::from_secs(3)).await;

    let first = exec_in_background(&sandbox, &format!("{} || exit 1", hold(700)));
    until_exists(&sandbox, "/held").await;
    crowd_out(&gateway, &several(&gateway, 3).await).await;
    let cause = first.await.unwrap().problem(424, "evicted");
    assert!(cause.contains("the machine ran out of memory"), "{cause}");
}

#[tokio::test]
async fn a_paused_sandbox_that_lost_a_process_cannot_be_resumed() {
    for by_kernel in [true, false] {
        let machine = Machine::new("1536M", 4000, "1G");
        let gateway = machine.gateway().await;
        let (paused, others) = (gateway.sandbox().await, several(&gateway, 3).await);
        paused.sh(&format!("{} >/dev/null 2>&1 &", hold(700))).await;
        until_exists(&paused, "/held").await;
        paused.post("/pause", json!({})).await.ok();

        if by_kernel {
            crowd_out(&gateway, &others).await;
        } else {
            for other in &others {
                other.sh(&format!("{} >/dev/null 2>&1 &", hold(350))).await;
                until_exists(other, "/held").await;
            }
        }
        let cause = paused.post("/resume", json!({})).await.problem(424, "evicted");
        assert!(cause.contains("machine") && cause.contains("memory"), "{cause}");
    }
}

#[tokio::test]
async fn a_start_waits_while_memory_is_low() {
    let machine = Machine::new("1024M", 4000, "1G");
    let gateway = machine.gateway().await;
    let sandbox = gateway.sandbox().await;
    // In steps, to end between the level at which starts wait and that at which a sandbox is evicted.
    let start = || gateway.post("/v1/sandboxes", json!({"image": "host", "startup_timeout_s": 5}));
    sandbox.sh("head -c 820M /dev/zero >/dev/shm/first").await;
    let refusal = loop {
        sandbox.sh("head -c 10M /dev/zero >>/dev/shm/more; sleep 0.2").await;
        match start().await {
            started if started.status < 300 => {
                drop(gateway.attach(&started.json()["id"]).stop().await)
            }
            refusal => break refusal,
        }
    };
    assert!(refusal.problem(424, "start_failed").contains("the machine is short of memory"));

    let (started, _) = tokio::join!(start(), sandbox.sh("sleep 0.5; rm /dev/shm/first"));
    started.ok();
}

#[tokio::test]
async fn the_sandbox_that_fills_the_disk_is_evicted_and_its_files_go() {
    for builder in [setups::root(), setups::user_with_subordinate_ids()] {
        let machine = Machine::new("2G", 4000, "2G");
        let gateway = machine.apply_to(builder).start().await;
        let (greedy, honest) = (gateway.sandbox().await, gateway.sandbox().await);
        honest.sh("head -c 100M /dev/zero >/own").await;
        let flood = "while :; do head -c 10M /dev/zero >>/log; sleep 0.01; done";
        let cause = greedy.post("/exec", json!({"command": flood})).await.problem(424, "evicted");
        assert!(cause.contains("short of disk space"), "{cause}");
        eventually("its files are gone", async || machine.disk.free_mib() > 1500).await;
        assert_eq!(honest.sh("echo small >/file; cat /file").await, "small");
    }
}

#[tokio::test]
async fn the_largest_is_blamed_even_if_it_is_paused_and_has_written_nothing() {
    let machine = Machine::new("2G", 4000, "1G");
    let gateway = machine.gateway().await;
    let (largest, others) = (gateway.sandbox().await, several(&gateway, 9).await);
    join_all(others.iter().map(|other| other.sh("head -c 1M /dev/zero >/own"))).await;
    largest.sh("fallocate -l 450M /large").await;
    largest.post("/pause", json!({})).await.ok();
    others[0].sh("for _ in $(seq 42); do head -c 10M /dev/zero >>/own; sleep 0.05; done").await;
    eventually("its files are gone", async || machine.disk.free_mib() > 400).await;
    assert!(largest.post("/resume", json!({})).await.problem(424, "evicted").contains("disk"));
}

#[tokio::test]
async fn sandboxes_that_use_up_the_process_ids_are_evicted() {
    let machine = Machine::new("2G", 1200, "1G");
    let gateway = machine.apply_to(setups::root().config("max_processes = 400")).start().await;
    let (honest, greedy) = (gateway.sandbox().await, several(&gateway, 3).await);
    let fill = "for _ in $(seq 380); do sleep 600 & sleep 0.005; done";
    let filling = Vec::from_iter(greedy.iter().map(|sandbox| exec_in_background(sandbox, fill)));
    while !filling.iter().all(|command| command.is_finished()) {
        assert_eq!(honest.sh("seq 3 | sort -r | xargs").await, "3 2 1");
    }
    let replies = join_all(filling).await.into_iter().map(Result::unwrap);
    let evicted = Vec::from_iter(replies.filter(|reply| reply.status != 200));
    assert!((1..3).contains(&evicted.len()), "{evicted:?}");
    assert!(evicted[0].problem(424, "evicted").contains("short of process ids"));
}

#[tokio::test]
async fn one_sandbox_cannot_use_up_inotify() {
    let use_up = "import ctypes, os, resource, time
libc = ctypes.CDLL(None); first = libc.inotify_init()
while libc.inotify_init() >= 0: pass
for name in range(10 ** 7):
    os.mkdir(path := f'/dev/shm/{name}')
    if libc.inotify_add_watch(first, path.encode(), 2) < 0: break
open('/held', 'w'); time.sleep(600)";
    let watch = "import ctypes; libc = ctypes.CDLL(None); print(libc.inotify_add_watch(libc.inotify_init(), b'/', 2))";
    for builder in [setups::root(), setups::user_with_one_id()] {
        let machine = Machine::new("4G", 4000, "1G");
        let gateway = machine.apply_to(builder).start().await;
        let (greedy, honest) = (gateway.sandbox().await, gateway.sandbox().await);
        greedy.post("/processes", json!({"command": ["python3", "-c", use_up]})).await.ok();
        until_exists(&greedy, "/held").await;
        assert_eq!(honest.exec(json!({"command": ["python3", "-c", watch]})).await.success(), "1");
    }
}

#[tokio::test]
async fn one_sandbox_cannot_use_up_asynchronous_io() {
    let set_up = "import ctypes, platform
number = {'x86_64': 206, 'aarch64': 0}[platform.machine()]
set_up = lambda: ctypes.CDLL(None).syscall(number, 512, ctypes.byref(ctypes.c_ulong())) == 0\n";
    let gateway = setups::root().start().await;
    let (greedy, honest) = (gateway.sandbox().await, gateway.sandbox().await);
    let use_up =
        format!("{set_up}while set_up(): pass\nopen('/held', 'w'); import time; time.sleep(600)");
    greedy.post("/processes", json!({"command": ["python3", "-c", use_up]})).await.ok();
    until_exists(&greedy, "/held").await;
    honest
        .exec(json!({"command": ["python3", "-c", format!("{set_up}assert set_up()")]}))
        .await
        .success();
}

#[tokio::test]
async fn a_timeout_ends_a_fork_bomb() {
    let machine = Machine::new("6G", 12_000, "1G");
    let gateway = machine.gateway().await;
    for (memory, session) in [("512Mi", Some("main")), ("4Gi", Some("main")), ("2Gi", None)] {
        let sandbox = gateway.sandbox_with(json!({"cpus": 1, "memory": memory})).await;
        let server = sandbox.run_in("main", "sleep 600 & echo $!").await.success().to_owned();
        let stopped = sandbox.sh("sleep 600 >/dev/null 2>&1 & kill -STOP $!; echo $!").await;
        let bomb = ":(){ :|:& };:; sleep 100";
        let command = if session.is_some() { json!(bomb) } else { json!(["bash", "-c", bomb]) };
        let body = json!({"command": command, "session": session, "timeout_s": 3});
        let output =
            tokio::time::timeout(Duration::from_secs(90), sandbox.exec(body)).await.unwrap();
        if memory == "512Mi" {
            // It has no room for all the processes that it may have.
            assert!(matches!(&*output.ended, "timeout" | "out_of_memory"), "{output:?}");
        } else {
            assert_eq!(output.ended, "timeout", "{output:?}");
            sandbox.sh(&format!("grep -q 'State:.[RS]' /proc/{server}/status")).await;
            sandbox.sh(&format!("grep -q 'State:.T' /proc/{stopped}/status")).await;
        }
        // The agent, a session's shell, the two sleepers, and this command.
        let count =
            async || sandbox.run("set -- /proc/[0-9]*; echo $#").await.stdout.trim().parse();
        eventually("none of its processes is left", async || {
            count().await.is_ok_and(|left: u32| left <= 5)
        })
        .await;
        sandbox.stop().await;
    }
}

#[tokio::test]
async fn a_sandbox_that_is_full_of_its_own_zombies_is_not_told_to_retry() {
    let gateway = setups::root().config("max_processes = 40").start().await;
    let sandbox = gateway.sandbox().await;
    let breed = "import os, time
while True:
    try: os.fork() or os._exit(0)
    except OSError: open('/held', 'w'); time.sleep(0.05)";
    sandbox.post("/processes", json!({"command": ["python3", "-c", breed]})).await.ok();
    until_exists(&sandbox, "/held").await;
    let refusal = sandbox.post("/exec", json!({"command": "true"})).await;
    assert!(refusal.problem(409, "limit_reached").contains("its limit of processes"));
    assert_eq!(refusal.json()["retryable"], false);
}

#[tokio::test]
async fn endless_output_is_cut_to_what_a_small_sandbox_can_hold() {
    let gateway = setups::root().start().await;
    let flood = json!({"command": "yes >&2 & yes", "timeout_s": 3});
    for (memory, floods) in [("64Mi", 1), ("256Mi", 8)] {
        let sandbox = gateway.sandbox_with(json!({"memory": memory})).await;
        for _ in 0..2 {
            for output in join_all((0..floods).map(|_| sandbox.exec(flood.clone()))).await {
                assert!(output.ended == "timeout" && output.truncated, "{}", output.ended);
                assert!(output.stdout.starts_with("y\n") && output.stderr.contains("bytes cut"));
            }
        }
        for _ in 0..8 {
            sandbox.post("/processes", flood.clone()).await.ok();
        }
        assert_eq!(sandbox.sh("sleep 4; head -c 1M /dev/zero | tr '\\0' x").await.len(), 1 << 20);
    }
}
