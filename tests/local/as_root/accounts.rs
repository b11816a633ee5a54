//! Users inside a sandbox, and what each kind of gateway says is missing.

use std::os::unix::fs::MetadataExt;

use sandgate_harness::{Builder, Gateway, Sandbox};

use super::setups;
use crate::checks::folder_of;

async fn start(builder: Builder) -> (Gateway, Sandbox, String) {
    let gateway = builder.start().await;
    let sandbox = gateway.sandbox().await;
    let limitations = sandbox.status().await["limitations"].to_string();
    (gateway, sandbox, limitations)
}

async fn accounts_are_real(sandbox: &Sandbox, foreign_owner: u32) {
    assert_eq!(sandbox.sh("useradd -m -u 1500 worker && su - worker -c 'id -u'").await, "1500");
    let intrusion = sandbox.run("su worker -c 'touch /etc/passwd'").await;
    assert!(intrusion.stderr.contains("Permission denied"), "{intrusion:?}");
    let set_id = "cp /usr/bin/id /tmp && chmod u+s /tmp/id && su worker -c '/tmp/id -u'";
    assert_eq!(sandbox.sh(set_id).await, "0");

    let pack =
        format!("cd /tmp; touch a; tar -cf a.tar --owner={foreign_owner} --group=8765 a; rm a");
    let unpacked = sandbox.sh(&format!("{pack}; tar -xf a.tar && stat -c %u:%g a")).await;
    assert_eq!(unpacked, format!("{foreign_owner}:8765"));
}

#[tokio::test]
async fn under_root_nothing_is_missing_and_packages_install() {
    let (gateway, sandbox, limitations) = start(setups::root()).await;
    assert!(
        ["cgroup", "subuid", "/usr"].iter().all(|gap| !limitations.contains(gap)),
        "{limitations}"
    );
    accounts_are_real(&sandbox, 718_322_462).await;
    assert_eq!(
        sandbox.sh("chown 2147483648:2147483648 /tmp/a; stat -c %u:%g /tmp/a").await,
        "2147483648:2147483648"
    );

    // Stored images and snapshots have these owners, so the lower ids must never move.
    sandbox.sh("chown 1000:268304383 /tmp/a").await;
    let stored = folder_of(&gateway, &sandbox).join("changes/0/tmp/a").metadata().unwrap();
    assert_eq!((stored.uid(), stored.gid()), (0x7000_0000 + 1000, 0x7ffd_ffff));

    let install = r"set -e; mkdir -p /p/DEBIAN /p/usr/share/doc/probe; echo here > /p/usr/share/doc/probe/note
        printf 'Package: probe\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\n' > /p/DEBIAN/control
        dpkg-deb --build /p /tmp/probe.deb; apt-get install -y /tmp/probe.deb; echo >> /usr/bin/zcat";
    sandbox.sh(install).await;
    assert_eq!(sandbox.sh("cat /usr/share/doc/probe/note").await, "here");
    assert!(!std::path::Path::new("/usr/share/doc/probe").exists());
}

#[tokio::test]
async fn subordinate_ids_give_an_ordinary_user_real_accounts() {
    let (_gateway, sandbox, limitations) = start(setups::user_with_subordinate_ids()).await;
    assert!(limitations.contains("cgroup") && !limitations.contains("subuid"), "{limitations}");
    accounts_are_real(&sandbox, 4321).await;
}

#[tokio::test]
async fn with_one_id_every_account_is_root_and_the_status_says_so() {
    let (gateway, sandbox, limitations) = start(setups::user_with_one_id()).await;
    assert!(limitations.contains("/etc/subuid") && gateway.log().contains("/etc/subuid"));
    assert_eq!(sandbox.sh("useradd worker && su worker -c 'id -u'").await, "0");
}
