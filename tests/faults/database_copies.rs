//! A gateway on a copy of another gateway's database, with the same backend.

use std::time::Duration;

use sandgate_harness::{Builder, Gateway, Sandbox, eventually, json};
use tokio::time::sleep;

/// Long enough for the sweep at start-up and the one 30 s later.
const TWO_SWEEPS: Duration = Duration::from_secs(35);

async fn start(gateway: &Gateway) -> Sandbox {
    let image = if gateway.e2b_stand_in().is_some() { "template:host" } else { "host" };
    gateway.sandbox_with(json!({"image": image})).await
}

/// How many machines the backend has, whichever gateway started them.
async fn machine_count(gateway: &Gateway) -> usize {
    match gateway.e2b_stand_in() {
        Some(stand_in) => stand_in.live_sandboxes().await as usize,
        None => gateway.local_machines().len(),
    }
}

async fn leaves_the_original_alone(builder: Builder) {
    let mut original = builder.start().await;
    let (inherited, stopped_in_copy) = (start(&original).await, start(&original).await);
    inherited.sh("echo saved >/file").await;
    let snapshot = inherited.post("/snapshots", json!({})).await.ok()["id"].take();
    let copied_database = original.copy_database().await;
    let started_later = start(&original).await;

    let copy = original.on_database(&copied_database);
    let own = start(&copy).await;
    assert_eq!(copy.attach(&json!(stopped_in_copy.id)).stop().await["state"], "stopped");
    let deleted = copy.delete(&format!("/v1/snapshots/{}", snapshot.as_str().unwrap())).await;
    assert!(deleted.status < 500, "{deleted:?}");
    sleep(TWO_SWEEPS).await;
    assert_eq!(machine_count(&original).await, 4, "a gateway removed the other's machines");

    let through_copy = copy.attach(&json!(inherited.id));
    for refusal in [
        through_copy.post("/exec", json!({"command": "true"})).await,
        through_copy.read("/file").await,
        through_copy.post("/pause", json!({})).await,
        through_copy.post("/fork", json!({})).await,
    ] {
        let names_the_remedy = refusal.text().contains("sandgate database claim");
        assert!(refusal.status == 421 && names_the_remedy, "{refusal:?}");
    }
    for sandbox in [inherited, stopped_in_copy, started_later, own] {
        assert_eq!(sandbox.sh("echo ok").await, "ok");
    }
    let restored = original.sandbox_with(json!({"snapshot": snapshot})).await;
    assert_eq!(restored.sh("cat /file").await, "saved");
}

async fn takes_over_after_a_claim(builder: Builder) {
    let mut original = builder.start().await;
    let in_backup = start(&original).await;
    in_backup.run_in("main", "A=kept").await.success();
    let backup = original.copy_database().await;
    let _missing_from_backup = start(&original).await;
    original.kill();

    let mut restored = original.on_database(&backup);
    let claim = || restored.cli(&["database", "claim"]).output().unwrap();
    let own = start(&restored).await;
    let refused = claim();
    let cause = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && cause.contains("sandbox"), "{refused:?}");
    own.stop().await;
    assert_eq!(machine_count(&restored).await, 2);

    let claimed = claim();
    assert!(claimed.status.success(), "{claimed:?}");
    restored.restart();
    let has_swept = async || machine_count(&restored).await == 1;
    eventually("the machine without a row is gone", has_swept).await;
    let in_backup = restored.attach(&json!(in_backup.id));
    assert_eq!(in_backup.run_in("main", "echo $A").await.success(), "kept");
    in_backup.stop().await;
    assert_eq!(machine_count(&restored).await, 0);
}

/// Makes a module with both tests, on gateways from `$builder`.
macro_rules! tests_on {
    ($name:ident, $builder:expr) => {
        mod $name {
            #[tokio::test]
            async fn a_copy_leaves_the_originals_sandboxes_and_snapshots_alone() {
                super::leaves_the_original_alone($builder).await;
            }

            #[tokio::test]
            async fn a_restored_copy_takes_over_after_a_claim() {
                super::takes_over_after_a_claim($builder).await;
            }
        }
    };
}

tests_on!(local_and_postgres, crate::on_local());
tests_on!(local_and_sqlite, crate::on_local().sqlite());
tests_on!(e2b_and_postgres, crate::on_e2b().await.0);
tests_on!(e2b_and_sqlite, crate::on_e2b().await.0.sqlite());
