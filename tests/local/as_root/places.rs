//! Data and home folders in unusual places, and machines that cannot run a sandbox.

use std::{fs, os::unix::fs::PermissionsExt};

use sandgate_harness::{Builder, json};
use tempfile::TempDir;

use super::setups;

async fn start_failure(builder: Builder) -> String {
    let gateway = builder.start().await;
    let reply = gateway.post("/v1/sandboxes", json!({"image": "host"})).await;
    assert_eq!(reply.json()["code"], "start_failed", "{reply:?}");
    reply.text()
}

#[tokio::test]
async fn data_and_home_folders_under_usr_stay_hidden() {
    for builder in [setups::root(), setups::user_with_one_id()] {
        let place = TempDir::new_in("/usr/share/misc").unwrap();
        fs::set_permissions(&place, fs::Permissions::from_mode(0o777)).unwrap();
        let path = |name| format!("{}/{name}", place.path().display());
        for folder in ["home", "public"] {
            fs::create_dir(path(folder)).unwrap();
        }
        let builder = builder.env("SANDGATE_DATA_DIR", &path("data")).env("HOME", &path("home"));
        let gateway = builder.start().await;
        let sandbox = gateway.sandbox().await;
        assert_eq!(sandbox.sh(&format!("ls -A {}", path(""))).await, "public");
        let copy =
            gateway.attach(&sandbox.post("/fork", json!({})).await.ok()["sandboxes"][0]["id"]);
        assert_eq!(copy.sh(&format!("ls -A {}", path(""))).await, "public");
    }
}

#[tokio::test]
async fn private_files_under_usr_local_stay_hidden() {
    let place = TempDir::new_in("/usr/local").unwrap();
    fs::set_permissions(&place, fs::Permissions::from_mode(0o755)).unwrap();
    for (name, mode) in [("key", 0o600), ("tool", 0o755)] {
        fs::write(place.path().join(name), "").unwrap();
        fs::set_permissions(place.path().join(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    let gateway = setups::root().start().await;
    assert_eq!(gateway.sandbox().await.sh(&format!("ls {}", place.path().display())).await, "tool");
}

#[tokio::test]
async fn mounts_under_usr_are_left_out_for_any_user() {
    let mount = "mount -t tmpfs none /usr/lib/apt; touch /usr/lib/apt/mounted";
    for script in [mount.to_owned(), format!("{mount}\n{}", setups::AS_NOBODY)] {
        let gateway = setups::after(&script).start().await;
        let sandbox = gateway.sandbox().await;
        sandbox.sh("test ! -e /usr/lib/apt/mounted && test ! -e /usr/src && rm /usr/bin/yes").await;
        let copy =
            gateway.attach(&sandbox.post("/fork", json!({})).await.ok()["sandboxes"][0]["id"]);
        copy.sh("python3 -c 'import json' && test ! -e /usr/bin/yes").await;
    }
}

#[tokio::test]
async fn a_data_folder_on_tmpfs_works() {
    let mount =
        r#"mkdir -p "$scratch/data"; mount -t tmpfs -o noexec,nosuid,nodev none "$scratch/data""#;
    let gateway = setups::after(mount).start().await;
    let sandbox = gateway.sandbox().await;
    sandbox.sh("rm -r /etc/security; mkdir /etc/security; cp /usr/bin/ls /tool").await;
    let copy = gateway.attach(&sandbox.post("/fork", json!({})).await.ok()["sandboxes"][0]["id"]);
    assert_eq!(copy.sh("/tool -A /etc/security").await, "");
}

#[tokio::test]
async fn a_data_folder_on_overlayfs_fails_with_the_remedy() {
    let mount = r#"cd "$scratch"; mkdir -p data lower upper work
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none data"#;
    assert!(start_failure(setups::after(mount)).await.contains("mount a volume"));
}

#[tokio::test]
async fn without_user_namespaces_a_start_fails_with_the_remedy() {
    // The limit belongs to the new namespace, not to the machine.
    let forbid = r#"exec unshare --map-root-user bash -ec \
        'echo 0 > /proc/sys/user/max_user_namespaces; exec "$0" "$@"' "$0" "$@""#;
    assert!(start_failure(setups::after(forbid)).await.contains("user.max_user_namespaces"));
}

#[tokio::test]
async fn with_a_masked_proc_a_start_fails_with_the_remedy() {
    let mask = "mount --bind /dev/null /proc/timer_list";
    assert!(start_failure(setups::after(mask)).await.contains("--privileged"));
}
