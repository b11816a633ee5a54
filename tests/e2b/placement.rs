//! E2B beside another backend, and pools on it.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use sandgate_harness::{Builder, E2bStandIn, Gateway, Value, eventually, json};

use crate::{IMAGE, templates::image};

async fn beside_local(settings: &str) -> (Builder, Arc<E2bStandIn>) {
    let stand_in = E2bStandIn::start().await;
    stand_in.proxy.flaky.store(false, Relaxed);
    let own = format!("[backends.own]\nkind = 'local'\n{settings}");
    (Gateway::builder().backends(&own).e2b("cloud", &stand_in), stand_in)
}

fn verdicts(placed: &Value) -> Vec<&str> {
    let route = placed["route"].as_array().unwrap();
    route.iter().map(|step| step["verdict"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn nothing_overflows_to_e2b_until_the_order_names_it() {
    let (builder, _stand_in) = beside_local("max_sandboxes = 0").await;
    let mut gateway = builder.start().await;
    let start = json!({"image": IMAGE});
    let plan = gateway.post("/v1/placements", start.clone()).await.ok();
    assert_eq!((&plan["backend"], verdicts(&plan)), (&Value::Null, vec!["excluded", "full"]));

    gateway.restart_with(|builder| builder.config("[routing]\norder = ['own', 'cloud']"));
    assert_eq!(gateway.post("/v1/sandboxes", start).await.ok()["backend"], "cloud");
}

#[tokio::test]
async fn e2b_comes_first_only_once_it_has_the_template_and_while_its_plan_has_room() {
    let (builder, stand_in) = beside_local("").await;
    let gateway = builder.config("[routing]\norder = ['cloud', 'own']").start().await;
    let image = image(&gateway);
    let start = json!({"image": image});
    let plan = gateway.post("/v1/placements", start.clone()).await.ok();
    assert_eq!((&plan["backend"], verdicts(&plan)), (&json!("own"), vec!["must_build", "chosen"]));

    gateway.sandbox_with(json!({"image": image, "backend": "cloud"})).await;
    assert_eq!(gateway.post("/v1/placements", start.clone()).await.ok()["backend"], "cloud");

    stand_in.proxy.max_sandboxes.store(1, Relaxed);
    let moved = gateway.post("/v1/sandboxes", start).await.ok();
    assert_eq!(
        (&moved["backend"], verdicts(&moved)),
        (&json!("own"), vec!["chosen", "failed", "chosen"])
    );
    assert_eq!(stand_in.live_sandboxes().await, 1);
}

#[tokio::test]
async fn a_pooled_sandbox_changes_hands_at_the_size_that_it_really_has() {
    let (builder, _stand_in) = beside_local("").await;
    let pool = format!("[[pools]]\nbackend = 'cloud'\nimage = '{IMAGE}'\nsize = 1\ncpus = 8");
    let gateway = builder.pools(&pool).start().await;
    let warm = async || {
        gateway.get("/v1/sandboxes?key=(pool)&state=running").await.ok()["sandboxes"][0].clone()
    };
    eventually("the pool is full", async || !warm().await.is_null()).await;
    let pooled = warm().await;

    let start = json!({"image": IMAGE, "backend": "cloud", "cpus": 8, "env": {"A": "mine"}});
    let sandbox = gateway.sandbox_with(start).await;
    assert_eq!(sandbox.sh("echo $A").await, "mine");
    let taken = sandbox.stop().await;
    assert_eq!(verdicts(&taken), ["pooled"]);
    assert_ne!(taken["cpus"], 8.0);
    assert_eq!(
        (&taken["cpus"], &taken["usd_per_hour"]),
        (&pooled["cpus"], &pooled["usd_per_hour"])
    );
    // Not in the middle of a fill, which the clean-up would leave to a lease.
    eventually("the pool is full again", async || !warm().await.is_null()).await;
}
