//! The local backend's images, against a real registry. Needs root and what `.ci/images` installs.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod cache;
mod commit;
mod faults;
mod import;
mod layers;
mod operator_logins;
mod pull;
mod registry;
mod slow_commit;
mod storage;
mod strangers;
mod tokens;

use std::{fs, path::Path, process::Command};

use sandgate_harness::{
    Client, Gateway, Value,
    oci::{Layer, TestImage},
};

/// An image in which `cat /name` prints `name`.
fn named(name: &str) -> TestImage {
    TestImage::of([Layer::system(), Layer::new().file("name", name)])
}

async fn name_in(client: &Client, start: Value) -> String {
    client.sandbox_with(start).await.sh("cat /name").await
}

/// Why a start failed.
async fn failure(client: &Client, start: Value) -> String {
    let reply = client.post("/v1/sandboxes", start).await;
    assert_eq!(reply.json()["code"], "start_failed", "{reply:?}");
    reply.json()["detail"].as_str().unwrap().to_owned()
}

/// How many entries a folder of the image cache has.
fn cached(gateway: &Gateway, part: &str) -> usize {
    fs::read_dir(gateway.data_dir().join("local/images").join(part)).unwrap().count()
}

/// What `sandgate images import` prints, or its complaint.
fn import(gateway: &Gateway, archive: &Path) -> Result<String, String> {
    let output = gateway.cli(&["images", "import"]).arg(archive).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn skopeo_copy() -> Command {
    let mut skopeo = Command::new("skopeo");
    skopeo.args(["--insecure-policy", "copy", "--quiet"]);
    skopeo
}
