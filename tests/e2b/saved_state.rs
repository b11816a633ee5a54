//! E2B calls a sandbox paused whenever it is not running and has a saved state, however old.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use sandgate_harness::{Client, E2bStandIn, Gateway, Sandbox, eventually, json};

use crate::{on_e2b, sandbox};

/// E2B's clock is an hour behind the gateway's, and then an hour ahead.
const SKEWS: [i64; 2] = [-3600, 3600];

struct Case {
    gateway: Gateway,
    stand_in: Arc<E2bStandIn>,
    sandbox: Sandbox,
    e2b_id: String,
}

impl Case {
    async fn new(clock_skew_s: i64) -> Self {
        let (gateway, stand_in) = on_e2b("").await;
        stand_in.proxy.clock_skew_s.store(clock_skew_s, Relaxed);
        let sandbox = sandbox(&gateway).await;
        let listed = stand_in.upstream.get("/v2/sandboxes").await.ok();
        let e2b_id = listed[0]["sandboxID"].as_str().unwrap().to_owned();
        Self { gateway, stand_in, sandbox, e2b_id }
    }

    async fn pause_and_resume(&self) {
        self.sandbox.post("/pause", json!({})).await.ok();
        self.sandbox.post("/resume", json!({})).await.ok();
    }

    async fn snapshots_on_e2b(&self) -> i64 {
        self.stand_in.upstream.count("SELECT COUNT(*) FROM snapshots").await
    }

    /// Restarts the gateway, so that it has only its database.
    fn restart(&mut self) {
        self.gateway.restart();
        self.sandbox = Client::new(&self.gateway.url).attach(&json!(self.sandbox.id));
    }

    async fn time_out_without_a_gateway(&mut self) {
        self.gateway.kill();
        self.stand_in.proxy.time_out(&self.e2b_id).await;
        self.restart();
    }

    /// Pauses the sandbox on E2B, as a gateway does that dies before it can record the pause.
    async fn pause_without_a_gateway(&mut self) {
        self.gateway.kill();
        let path = format!("/sandboxes/{}/pause", self.e2b_id);
        Client::new(&self.stand_in.url).post(&path, json!({})).await;
        self.restart();
    }

    async fn assert_ended(&self) {
        self.sandbox.post("/exec", json!({"command": "true"})).await.problem(424, "backend_lost");
        self.sandbox.post("/resume", json!({})).await.problem(424, "backend_lost");
        assert_eq!(self.stand_in.proxy.stale_resumes.load(Relaxed), 0);
        let (e2b, path) = (Client::new(&self.stand_in.url), format!("/sandboxes/{}", self.e2b_id));
        eventually("its old state is deleted", async || e2b.get(&path).await.json()["code"] == 404)
            .await;
    }

    async fn assert_paused_with(&self, work: &str) {
        self.sandbox.post("/exec", json!({"command": "true"})).await;
        assert_eq!(self.sandbox.status().await["state"], "paused");
        self.sandbox.post("/resume", json!({})).await.ok();
        assert_eq!(self.sandbox.sh("cat /tmp/work").await, work);
    }
}

#[tokio::test]
async fn a_timeout_after_a_resume_is_an_end() {
    for skew in SKEWS {
        let mut case = Case::new(skew).await;
        case.pause_and_resume().await;
        case.time_out_without_a_gateway().await;
        case.assert_ended().await;
    }
}

#[tokio::test]
async fn a_timeout_after_a_snapshot_is_an_end_for_another_replica_too() {
    for skew in SKEWS {
        let mut case = Case::new(skew).await;
        let replica = case.gateway.replica();
        case.sandbox.post("/snapshots", json!({})).await.ok();
        case.sandbox = replica.attach(&json!(case.sandbox.id));
        case.gateway.kill();
        case.stand_in.proxy.time_out(&case.e2b_id).await;
        case.assert_ended().await;
    }
}

#[tokio::test]
async fn a_timeout_after_a_fork_is_an_end_once_the_forks_snapshot_is_gone() {
    let mut case = Case::new(3600).await;
    let [copy] = case.sandbox.fork().await;
    copy.stop().await;
    eventually("the snapshot is deleted", async || case.snapshots_on_e2b().await == 0).await;
    case.time_out_without_a_gateway().await;
    case.assert_ended().await;
}

#[tokio::test]
async fn a_timeout_after_a_snapshot_that_was_never_recorded_is_an_end() {
    for is_deleted in [false, true] {
        let mut case = Case::new(0).await;
        case.stand_in.proxy.holds_snapshot_replies.store(true, Relaxed);
        let request = case.sandbox.request(reqwest::Method::POST, "/snapshots").json(&json!({}));
        tokio::spawn(request.send());
        let listed = async || case.stand_in.upstream.get("/snapshots").await.ok() != json!([]);
        eventually("E2B has the snapshot", listed).await;
        if is_deleted {
            case.restart();
            eventually("the snapshot is deleted", async || case.snapshots_on_e2b().await == 0)
                .await;
        }
        case.time_out_without_a_gateway().await;
        case.assert_ended().await;
    }
}

#[tokio::test]
async fn a_pause_that_fails_does_not_bring_back_an_earlier_pause() {
    let case = Case::new(0).await;
    case.pause_and_resume().await;
    case.stand_in.proxy.fails_next_pause.store(true, Relaxed);
    case.sandbox.post("/pause", json!({})).await;
    case.assert_ended().await;
}

#[tokio::test]
async fn a_sandbox_that_was_wrongly_recorded_as_paused_is_not_resumed() {
    let case = Case::new(0).await;
    case.pause_and_resume().await;
    case.sandbox.post("/pause", json!({})).await.ok();
    // On E2B, it runs again and then loses its state in a pause that fails.
    let (e2b, path) = (Client::new(&case.stand_in.url), format!("/sandboxes/{}", case.e2b_id));
    e2b.post(&format!("{path}/connect"), json!({"timeout": 60})).await.ok();
    case.stand_in.proxy.fails_next_pause.store(true, Relaxed);
    e2b.post(&format!("{path}/pause"), json!({})).await;

    case.sandbox.post("/resume", json!({})).await;
    case.assert_ended().await;
}

#[tokio::test]
async fn a_pause_that_was_never_recorded_is_not_an_end() {
    for skew in SKEWS {
        let mut case = Case::new(skew).await;
        case.sandbox.sh("echo first >/tmp/work").await;
        case.pause_without_a_gateway().await;
        case.assert_paused_with("first").await;

        case.sandbox.sh("echo resumed >/tmp/work").await;
        case.pause_without_a_gateway().await;
        case.assert_paused_with("resumed").await;

        case.sandbox.sh("echo saved >/tmp/work").await;
        case.sandbox.post("/snapshots", json!({})).await.ok();
        case.pause_without_a_gateway().await;
        case.assert_paused_with("saved").await;
    }
}

#[tokio::test]
async fn a_snapshot_of_a_paused_sandbox_is_refused_with_the_remedy() {
    let case = Case::new(0).await;
    case.sandbox.sh("echo kept >/tmp/work").await;
    case.sandbox.post("/pause", json!({})).await.ok();
    let refusal = case.sandbox.post("/snapshots", json!({})).await.text();
    assert!(refusal.contains("resume it first"), "{refusal}");
    case.assert_paused_with("kept").await;
}
