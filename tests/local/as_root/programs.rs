//! Programs that need more of a container than most do.

use sandgate_harness::{Sandbox, eventually, json};

use super::setups;

async fn python(sandbox: &Sandbox, script: &str) -> String {
    sandbox.exec(json!({"command": ["python3", "-c", script]})).await.success().to_owned()
}

/// A static 32-bit x86 program that makes one system call, and exits with minus its result.
#[cfg(target_arch = "x86_64")]
fn program_that_calls(number: u32, first_argument: u32) -> Vec<u8> {
    const ADDRESS: u32 = 0x0804_8000;
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let header = words(&[0x0003_0002, 1, ADDRESS + 84, 52, 0, 0, 0x0020_0034, 1, 0]);
    let segment = words(&[1, 0, ADDRESS, ADDRESS, 128, 128, 5, 4096]);
    let (load_eax, load_ebx, call, negate_into_ebx) =
        ([0xb8], [0xbb], [0xcd, 0x80], [0xf7, 0xd8, 0x89, 0xc3]);
    let [number, argument, exit] = [number, first_argument, 1].map(u32::to_le_bytes);
    let code = [
        &load_eax[..],
        &number,
        &load_ebx,
        &argument,
        &call,
        &negate_into_ebx,
        &load_eax,
        &exit,
        &call,
    ];
    [b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0", &header[..], &segment, &code.concat(), &[0; 32]]
        .concat()
}

#[cfg(target_arch = "x86_64")]
#[tokio::test]
async fn a_32_bit_program_runs_under_the_same_filter() {
    let gateway = setups::root().start().await;
    let sandbox = gateway.sandbox().await;
    let (permission_denied, no_such_call, no_such_family) = (1, 38, 97);
    for (call, number, argument, status) in [
        ("exit", 1, 0, 0),
        ("unshare of a user namespace", 310, 0x1000_0000, permission_denied),
        ("userfaultfd", 374, 1, permission_denied),
        ("io_uring_setup", 425, 1, no_such_call),
        ("socket of vsock", 359, 40, no_such_family),
        ("socket through socketcall", 102, 1, permission_denied),
    ] {
        sandbox.write("/program", program_that_calls(number, argument)).await.ok();
        assert_eq!(
            sandbox.run("chmod +x /program; /program").await.exit_code,
            Some(status),
            "{call}"
        );
    }
}

#[tokio::test]
async fn ping_works_and_no_other_raw_socket_does() {
    let refused = "from socket import *
def is_refused(make):
    try: make()
    except OSError: return True
print(is_refused(lambda: socket(AF_INET, SOCK_RAW, IPPROTO_ICMP)), [is_refused(make) for make in [
    lambda: socket(AF_INET, SOCK_RAW, IPPROTO_TCP), lambda: socket(AF_INET, SOCK_RAW, IPPROTO_RAW),
    lambda: socket(AF_PACKET, SOCK_RAW), lambda: socket(AF_INET, 10, 3),
    lambda: socket(AF_INET, SOCK_RAW, IPPROTO_ICMP).setsockopt(IPPROTO_IP, IP_HDRINCL, 1)]].count(True))";
    for builder in [setups::root(), setups::user_with_subordinate_ids(), setups::user_with_one_id()]
    {
        let gateway = builder.start().await;
        let sandbox = gateway.sandbox().await;
        sandbox
            .sh("ping -c1 127.0.0.1 && useradd worker && su worker -c 'ping -c1 127.0.0.1'")
            .await;
        assert_eq!(python(&sandbox, refused).await, "None 5");
    }
}

#[tokio::test]
async fn the_limits_can_be_read_in_the_cgroup_and_not_changed() {
    let gateway = setups::root().start().await;
    let sandbox = gateway.sandbox_with(json!({"cpus": 0.5, "memory": "512Mi"})).await;
    let read = "cd /sys/fs/cgroup; { cat memory.max cpu.max || cat memory/memory.limit_in_bytes \
        cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us; } | xargs";
    assert_eq!(sandbox.sh(read).await, "536870912 50000 100000");
    let raise = sandbox.run("cd /sys/fs/cgroup; cd pids; echo max >pids.max").await;
    assert!(raise.stderr.contains("Read-only file system"), "{raise:?}");
}

#[tokio::test]
async fn free_memory_falls_as_the_sandbox_uses_it() {
    let gateway = setups::root().start().await;
    let sandbox = gateway.sandbox_with(json!({"memory": "512Mi"})).await;
    let available = async || -> u32 {
        sandbox
            .sh("awk '/MemAvailable/ { print int($2 / 1024) }' /proc/meminfo")
            .await
            .parse()
            .unwrap()
    };
    assert!(available().await > 480);
    sandbox.sh("head -c 200M /dev/zero >/dev/shm/held").await;
    eventually("the file counts", async || (280..312).contains(&available().await)).await;
}

#[tokio::test]
async fn a_thread_is_asked_for_its_cpus_by_its_id() {
    let gateway = setups::root().start().await;
    let sandbox = gateway.sandbox_with(json!({"cpus": 1})).await;
    let script = "import os, threading, time
other = threading.Thread(target=time.sleep, args=[60], daemon=True); other.start()
os.sched_setaffinity(other.native_id, [0])
try: os.sched_getaffinity(99999)
except ProcessLookupError: print(os.sched_getaffinity(other.native_id), os.sched_getaffinity(1))";
    assert_eq!(python(&sandbox, script).await, "{0} {0}");
}

#[tokio::test]
async fn a_shell_that_may_not_be_run_is_not_called_missing() {
    let gateway = setups::root().start().await;
    let sandbox = gateway.sandbox().await;
    sandbox.sh("chmod 0 /bin/sh").await;
    let output = sandbox.run("true").await;
    assert!(
        output.exit_code == Some(126) && output.stderr.contains("permission denied"),
        "{output:?}"
    );
}
