//! Pushing a sandbox as an image, through the route that ROCK's `commit` calls.

use std::process::Command;

use sandgate_harness::{
    Gateway, Sandbox, Value, json,
    oci::{Layer, TestImage},
};

use crate::{
    layers::{DESCRIBE, DESCRIPTION, varied},
    registry::{PASSWORD, Registry, USER, login},
    run,
};

async fn commit(gateway: &Gateway, sandbox: &Sandbox, name: &str, password: &str) -> Value {
    let body = json!({"sandbox_id": sandbox.id, "image_tag": name, "username": USER, "password": password});
    gateway.post("/apis/envs/sandbox/v1/commit", body).await.json()
}

#[tokio::test]
async fn a_committed_sandbox_runs_elsewhere_with_its_files_and_without_its_variables() {
    let (gateway, registry) = (Gateway::start().await, Registry::private().await);
    let system = Layer::system().programs(&["mkdir"]).file("d/gone", "").file("d/e/old", "");
    let config = json!({"Env": ["PATH=/bin", "A=1"], "WorkingDir": "/d"});
    let image = TestImage::of([system, varied()]).with(config).load(&gateway);
    let sandbox = gateway.sandbox_with(json!({"image": image, "env": {"TOKEN": "s3cret"}})).await;
    sandbox.sh("rm -r gone e; mkdir e; echo made >e/new").await;
    let name = registry.name("result:1");
    let reply = commit(&gateway, &sandbox, &name, PASSWORD).await;
    assert_eq!(reply["result"]["phase"], "SUCCEEDED", "{reply}");
    assert_eq!(sandbox.sh("cat e/new").await, "made");

    let elsewhere = Gateway::start().await;
    let copy = elsewhere.sandbox_with(json!({"image": name, "registry_login": login()})).await;
    assert_eq!(copy.sh("echo $A $TOKEN $(ls) $(ls e) $(cat e/new)").await, "1 e new made");
    assert_eq!(copy.sh(DESCRIBE).await, DESCRIPTION);
    let changes = run(Command::new("zcat").arg(registry.layer_file(&name, 2)));
    assert!(changes.contains("made") && !changes.contains("s3cret"));
}

#[tokio::test]
async fn a_commit_that_cannot_work_says_why() {
    let (gateway, registry) = (Gateway::start().await, Registry::private().await);
    let name = registry.name("result:1");
    let sandbox = gateway.sandbox_with(json!({"image": crate::named("a").load(&gateway)})).await;
    let reply = commit(&gateway, &sandbox, &name, "wrong").await.to_string();
    assert!(reply.contains("denied access"), "{reply}");

    let on_host = gateway.sandbox_with(json!({"image": "host"})).await;
    let reply = commit(&gateway, &on_host, &name, PASSWORD).await.to_string();
    assert!(reply.contains("`host`"), "{reply}");
}
