//! What programs expect of a container. `tests/docker` compares much more with a real one.

use rustix::{process::Pid, thread::sched_getaffinity};
use sandgate_harness::{Gateway, json};

use super::agent_of;

pub(crate) async fn a_sandbox_sees_its_own_size_and_runs_on_every_core(gateway: Gateway) {
    let sandbox = gateway.sandbox_with(json!({"cpus": 1, "memory": "512Mi"})).await;
    for (question, answer) in [
        ("nproc", "1"),
        ("getconf _NPROCESSORS_ONLN", "1"),
        ("grep -c ^processor /proc/cpuinfo", "1"),
        ("grep -c '^cpu[0-9]' /proc/stat", "1"),
        ("echo $(($(getconf _PHYS_PAGES) * $(getconf PAGESIZE) >> 20))", "512"),
        ("grep MemTotal /proc/meminfo | xargs", "MemTotal: 524288 kB"),
        // The sandbox's answers are right, so it needs none of the variables that pods get.
        ("echo ${OMP_NUM_THREADS:-unset}", "unset"),
        ("taskset -c 0 nproc", "1"),
        // The 39th field is the machine's number for the core that the process last ran on.
        ("taskset -c $(cut -d' ' -f39 /proc/self/stat) nproc", "1"),
        ("taskset -c 1000 true 2>/dev/null || echo refused", "refused"),
    ] {
        assert_eq!(sandbox.sh(question).await, answer, "{question}");
    }

    // Even a program that pins itself to the one CPU that it sees.
    sandbox.sh("taskset -pc 0 1").await;
    let agent = Pid::from_raw(agent_of(&gateway, &sandbox));
    assert!(sched_getaffinity(agent).unwrap() == sched_getaffinity(None).unwrap());
}

pub(crate) async fn it_has_what_docker_puts_in_a_container(gateway: Gateway) {
    let sandbox = gateway.sandbox().await;
    sandbox
        .sh("grep -q ' /proc proc ' /etc/mtab && test -e /.dockerenv && test -d /dev/mqueue")
        .await;
    sandbox.sh("test $HOSTNAME = $(uname -n) && grep -q ip6-localhost /etc/hosts && df -a").await;
}

pub(crate) async fn an_archive_unpacks_whoever_owns_its_files(gateway: Gateway) {
    let sandbox = gateway.sandbox().await;
    for owners in ["--owner=718322462 --group=454177323", "--owner=4294967294 --group=0"] {
        sandbox
            .sh(&format!("cd /tmp; touch a; tar -cf a.tar {owners} a; rm a; tar -xf a.tar"))
            .await;
    }
}
