//! What the backend under test says that a pause and a snapshot keep.
//!
//! Where the backend lacks an operation, these functions assert that the gateway refuses it. A test that
//! then returns early has still checked the behaviour that users of that backend see.

use sandgate_harness::{Client, Sandbox, image, json};
use sandgate_model::Keeps;

/// What a pause keeps, or `None` after checking that a pause is refused.
pub(crate) async fn pause_or_refusal(sandbox: &Sandbox) -> Option<Keeps> {
    offered_or_refused(sandbox, "pause", &["/pause"], "cannot pause").await
}

/// What a snapshot keeps, or `None` after checking that snapshots and forks are refused.
pub(crate) async fn snapshot_or_refusal(sandbox: &Sandbox) -> Option<Keeps> {
    offered_or_refused(sandbox, "snapshot", &["/snapshots", "/fork"], "cannot take a snapshot")
        .await
}

/// Whether the backend builds Dockerfiles. If not, checks that a build is refused.
pub(crate) async fn builds_or_refusal(client: &Client) -> bool {
    let backend = client.get("/v1/backends").await.ok()["backends"][0].take();
    if backend["build"] == false {
        let refused = client.build("refused", &format!("FROM {}", image())).await;
        let cause = if backend["kind"] == "e2b" { "build a Dockerfile" } else { "`[storage]`" };
        assert!(refused.failure("unsupported").contains(cause), "{refused:?}");
    }
    backend["build"].as_bool().unwrap()
}

async fn offered_or_refused(
    sandbox: &Sandbox,
    capability: &str,
    routes: &[&str],
    refusal: &str,
) -> Option<Keeps> {
    let backends = sandbox.client.get("/v1/backends").await.ok();
    let keeps = backends["backends"][0].get(capability).expect("the backend reports it");
    let keeps: Option<Keeps> = serde_json::from_value(keeps.clone()).unwrap();
    if keeps.is_none() {
        for route in routes {
            let detail = sandbox.post(route, json!({})).await.problem(422, "unsupported");
            assert!(detail.contains(refusal), "{detail}");
        }
        assert_eq!(sandbox.sh("echo unharmed").await, "unharmed");
    }
    keeps
}

/// Starts a background process that [`has_background_process`] looks for.
pub(crate) async fn start_background_process(sandbox: &Sandbox) {
    sandbox.sh("setsid sleep 7654 </dev/null >/dev/null 2>&1 &").await;
    sandgate_harness::eventually("it runs", async || has_background_process(sandbox).await).await;
}

pub(crate) async fn has_background_process(sandbox: &Sandbox) -> bool {
    sandbox.run("cat /proc/[0-9]*/cmdline").await.stdout.contains("sleep\x007654")
}
