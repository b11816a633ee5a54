//! What a workload can and cannot do.

use std::{fs, path::Path};

use sandgate_harness::{Gateway, json};

use super::agent_of;

pub(crate) async fn the_machines_files_are_out_of_sight(gateway: Gateway) {
    let sandbox = gateway.sandbox().await;
    let scratch = gateway.folder().display().to_string();
    assert!(gateway.data_dir().is_dir());
    for root in ["", "/proc/1/root", "/proc/1/cwd/../..", "/usr/../.."] {
        sandbox.sh(&format!("test -d {root}/etc && test ! -e {root}{scratch}")).await;
    }
    assert_eq!(sandbox.sh("find /root /home /mnt /opt /srv /tmp -mindepth 1").await, "");
    assert_eq!(sandbox.sh("cut -d: -f2 /etc/shadow | sort -u").await, "*");
    sandbox
        .sh("test ! -e /etc/ssh && test ! -e /etc/ssl/private && test ! -e /etc/machine-id")
        .await;

    let traces =
        sandbox.sh("cat /proc/1/environ /proc/1/mountinfo; ls -l /proc/1/fd/ /proc/1/exe").await;
    assert!(!traces.contains(&scratch) && !traces.contains("SANDGATE_"), "{traces}");
    assert!(!traces.contains(sandgate_harness::executable().to_str().unwrap()), "{traces}");

    let name = format!("/usr/bin/{}", sandbox.id);
    sandbox.sh(&format!("echo mine > {name}")).await;
    assert!(!Path::new(&name).exists());
}

pub(crate) async fn sandboxes_share_nothing(gateway: Gateway) {
    let (one, other) = tokio::join!(gateway.sandbox(), gateway.sandbox());
    let places = "/tmp /dev/shm /etc /usr/bin /root";
    one.sh(&format!("for place in {places}; do touch $place/from-one; done; sleep 7654 &")).await;
    assert_eq!(other.sh(&format!("find {places} -name from-one")).await, "");
    assert!(!other.sh("cat /proc/[0-9]*/cmdline").await.contains("7654"));

    for kind in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let (path, command) =
            (format!("/proc/self/ns/{kind}"), format!("readlink /proc/self/ns/{kind}"));
        let (first, second) = (one.sh(&command).await, other.sh(&command).await);
        assert!(first != second && Path::new(&first) != fs::read_link(path).unwrap(), "{kind}");
    }
}

pub(crate) async fn the_gateway_is_out_of_reach(gateway: Gateway) {
    let sandbox = gateway.sandbox().await;
    let port = gateway.url.rsplit(':').next().unwrap();
    let attempt = sandbox.run(&format!("bash -c ': </dev/tcp/127.0.0.1/{port}'")).await;
    assert!(attempt.stderr.contains("Connection refused"), "{attempt:?}");
}

pub(crate) async fn root_has_no_power_over_the_kernel(gateway: Gateway) {
    let sandbox = gateway.sandbox().await;
    assert_eq!(sandbox.sh("id -u").await, "0");
    let outside =
        fs::read_to_string(format!("/proc/{}/status", agent_of(&gateway, &sandbox))).unwrap();
    assert!(outside.contains("Seccomp:\t2") && !outside.contains("Uid:\t0\t"), "{outside}");

    for command in ["unshare --user true", "unshare --mount true", "mknod /tmp/null c 1 3"] {
        let refused = sandbox.run(command).await;
        assert!(refused.stderr.contains("Operation not permitted"), "{command}: {refused:?}");
    }
    sandbox
        .sh("test ! -w /proc/sys/kernel/core_pattern && test ! -w /proc/1/root/sys/kernel")
        .await;
    let devices = sandbox
        .sh("find /dev -maxdepth 1 ! -type d ! -type l -printf '%f\\n' | sort | xargs")
        .await;
    assert_eq!(devices, "full null random tty urandom zero");
}

pub(crate) async fn root_can_set_up_a_task(gateway: Gateway) {
    let sandbox = gateway.sandbox().await;
    let steps = [
        "echo '127.0.0.9 task' >> /etc/hosts && getent hosts task && getent hosts $(uname -n)",
        "echo line > /data/logs/task.log",
        "printf '#!/bin/sh\\n' > /usr/local/bin/tool && chmod +x /usr/local/bin/tool && tool",
        "awk 'BEGIN { exit 0 }'",
        "useradd -m worker && su worker -c 'touch ~/file' && chown worker /data/logs/task.log",
        "cd /tmp && touch a && tar -cf a.tar --owner=4321 --group=8765 a && rm a && tar -xf a.tar",
    ];
    for step in steps {
        sandbox.sh(step).await;
    }
}

pub(crate) async fn a_command_cannot_outgrow_the_memory_limit(gateway: Gateway) {
    let sandbox = gateway.sandbox_with(json!({"memory": "64M"})).await;
    let hold = |size| format!("dd if=/dev/zero of=/dev/null count=1 bs={size}");
    sandbox.run_in("main", "A=kept").await.success();
    sandbox.sh(&hold("16M")).await;
    assert_ne!(sandbox.run(&hold("256M")).await.exit_code, Some(0));
    assert_eq!(sandbox.run_in("main", "echo $A").await.success(), "kept");
}
