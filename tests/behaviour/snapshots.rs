//! Snapshots and forks.

use sandgate_harness::{Gateway, eventually, json};
use sandgate_model::Keeps;

use crate::capabilities::{has_background_process, snapshot_or_refusal, start_background_process};

#[tokio::test]
async fn a_snapshot_keeps_what_the_backend_says_and_outlasts_its_sandbox() {
    let gateway = Gateway::start().await;
    let original = gateway.sandbox().await;
    let Some(keeps) = snapshot_or_refusal(&original).await else { return };
    original.sh("mkdir -p /workspace; echo before >/workspace/file; touch /tmp/file").await;
    start_background_process(&original).await;
    let snapshot = original.post("/snapshots", json!({})).await.ok();
    assert_eq!(snapshot["keeps"], json!(keeps));
    assert!(has_background_process(&original).await);
    original.sh("echo after >/workspace/file").await;
    original.stop().await;

    let start = json!({"snapshot": snapshot["id"]});
    let copy = gateway.sandbox_with(start.clone()).await;
    let has_other_files = copy.run("test -e /tmp/file").await.exit_code == Some(0);
    assert_eq!(has_other_files, keeps >= Keeps::Files);
    // The stand-in for E2B takes its snapshots on a local backend, which saves only files.
    let has_processes = keeps == Keeps::Processes && gateway.e2b_stand_in().is_none();
    assert_eq!(has_background_process(&copy).await, has_processes);

    assert_eq!(gateway.get("/v1/snapshots").await.ok()["snapshots"], json!([snapshot]));
    gateway.delete(&format!("/v1/snapshots/{}", snapshot["id"].as_str().unwrap())).await.ok();
    gateway.post("/v1/sandboxes", start).await.problem(404, "not_found");
    assert_eq!(copy.sh("cat /workspace/file").await, "before");
}

#[tokio::test]
async fn a_command_runs_once_through_a_snapshot() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let Some(_) = snapshot_or_refusal(&sandbox).await else { return };
    let command = sandbox
        .run_in("main", "echo x >>/tmp/n; until [ -e /tmp/go ]; do sleep 0.05; done; cat /tmp/n");
    let interfere = async {
        eventually("it began", async || sandbox.read("/tmp/n").await.status == 200).await;
        sandbox.post("/snapshots", json!({})).await.ok();
        sandbox.write("/tmp/go", "").await.ok();
    };
    assert_eq!(tokio::join!(command, interfere).0.success(), "x");
}

#[tokio::test]
async fn forks_are_independent() {
    let gateway = Gateway::start().await;
    let original = gateway.sandbox().await;
    let Some(_) = snapshot_or_refusal(&original).await else { return };
    original.run_in("main", "exec 7>>/log; echo shared >&7").await.success();
    let [appends, deletes, waits] = original.fork().await;
    original.run_in("main", "echo original >&7").await.success();
    appends.sh("echo copy >> /log").await;
    deletes.sh("rm /log").await;

    assert_eq!(original.sh("cat /log").await, "shared\noriginal");
    original.stop().await;
    assert_eq!(appends.sh("cat /log").await, "shared\ncopy");
    assert_eq!(waits.sh("cat /log").await, "shared");
    let [later] = deletes.fork().await;
    later.sh("test ! -e /log").await;
    assert_eq!(gateway.get("/v1/snapshots").await.ok()["snapshots"], json!([]));
}
