//! What unpacking keeps, and where it stops.

use std::fs;

use sandgate_harness::{
    Gateway, json,
    oci::{Layer, TestImage, write_archive},
};
use tar::EntryType;
use tempfile::TempDir;

use crate::import;

/// `cap_net_bind_service=ep`, as the kernel stores it.
const BIND_SERVICE: [u8; 20] = [1, 0, 0, 2, 0, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// Files of every kind, which `DESCRIBE` shows as `DESCRIPTION`.
pub(crate) fn varied() -> Layer {
    let owned = |mode| {
        move |header: &mut tar::Header| {
            header.set_mode(mode);
            header.set_uid(1234);
            header.set_gid(2345);
            header.set_mtime(1_000_000_000);
        }
    };
    Layer::new()
        .programs(&["getcap"])
        .entry(EntryType::Directory, "v", "", owned(0o2750))
        .xattr("security.capability", &BIND_SERVICE)
        .entry(EntryType::Regular, "v/program", "text", owned(0o4755))
        .link(EntryType::Link, "v/twin", "v/program")
        .entry(EntryType::Fifo, "v/fifo", "", owned(0o600))
}
pub(crate) const DESCRIBE: &str =
    "stat -c '%n %A %u:%g %Y' /v /v/fifo /v/program; stat -c %h /v/twin; getcap /v/twin";
pub(crate) const DESCRIPTION: &str = "/v drwxr-s--- 1234:2345 1000000000
/v/fifo prw------- 1234:2345 1000000000
/v/program -rwsr-xr-x 1234:2345 1000000000
2
/v/twin cap_net_bind_service=ep";

#[tokio::test]
async fn owners_modes_times_links_and_capabilities_are_kept() {
    let gateway = Gateway::start().await;
    let image = TestImage::of([Layer::system(), varied()]).load(&gateway);
    let sandbox = gateway.sandbox_with(json!({"image": image})).await;
    assert_eq!(sandbox.sh(DESCRIBE).await, DESCRIPTION);
}

#[tokio::test]
async fn an_image_may_have_as_many_layers_as_docker_allows_and_repeat_them() {
    let gateway = Gateway::start().await;
    let own = (0..125).map(|n| Layer::new().file(&format!("d/{n}"), "").file("top", n.to_string()));
    let layers = [Layer::system(), Layer::new()].into_iter().chain(own).chain([Layer::new()]);
    let image = TestImage::of(layers).load(&gateway);
    let sandbox = gateway.sandbox_with(json!({"image": image})).await;
    assert_eq!(sandbox.sh("echo $(ls /d | wc -l) $(cat /top)").await, "125 124");
}

#[tokio::test]
async fn names_and_links_that_point_out_of_a_layer_stay_inside_it() {
    let gateway = Gateway::start().await;
    let outside = TempDir::new_in("/tmp").unwrap();
    let folder = outside.path().to_str().unwrap();
    // Open to all, so that only containment can keep the files out.
    fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let layer = Layer::system()
        .file(&format!("{}{folder}/dotted", "../".repeat(12)), "")
        .file(&format!("{folder}/absolute"), "")
        .link(EntryType::Symlink, "door", folder)
        .file("door/linked", "")
        .entry(EntryType::Char, "door/device", "", |_| {});
    let sandbox =
        gateway.sandbox_with(json!({"image": TestImage::of([layer]).load(&gateway)})).await;
    assert_eq!(sandbox.sh(&format!("echo $(ls {folder})")).await, "absolute dotted linked");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);

    let secret = format!("{folder}/secret");
    fs::write(&secret, "").unwrap();
    let complaint = refusal(&gateway, Layer::new().link(EntryType::Link, "copy", &secret));
    assert!(complaint.contains("/copy: No such file"), "{complaint}");
}

#[tokio::test]
async fn an_endless_name_or_a_vast_size_is_refused_at_once() {
    let gateway = Gateway::start().await;
    let name = Layer::new().entry(EntryType::GNULongName, "name", vec![b'a'; 2 << 20], |_| {});
    assert!(refusal(&gateway, name.file("file", "")).contains("more than 1 MiB"));
    let vast =
        Layer::new().entry(EntryType::Regular, "vast", "", |header| header.set_size(1 << 50));
    assert!(refusal(&gateway, vast).contains("max_size"));
}

fn refusal(gateway: &Gateway, layer: Layer) -> String {
    let archive = gateway.folder().join("bad.tar");
    write_archive(&archive, "localhost/bad:1", &[TestImage::of([layer])]);
    import(gateway, &archive).unwrap_err()
}
