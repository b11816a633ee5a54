//! A client whose sandboxes take all that they can get.

use std::{sync::Arc, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::Method;
use sandgate_harness::{Value, json};
use tokio::time::{Instant, sleep};

use super::tenant::{Tenant, World};

/// What it takes, its sandbox's memory, and its command.
const APPETITES: [(&str, &str, &str); 4] = [
    ("greedy for memory", "64Gi", "tail /dev/zero"),
    ("greedy for disk", "64Gi", "yes >/log"),
    ("greedy for processes", "64Gi", "f() { f | f & }; f; sleep 60"),
    ("greedy for output", "64Mi", "yes >&2 & yes"),
];

/// Goes through every `step`th appetite, from the `first`.
pub(super) async fn work(world: Arc<World>, seed: u64, first: usize, step: usize) {
    let (mut client, mut random) = (Tenant::new(world.clone(), seed), StdRng::seed_from_u64(seed));
    for (appetite, memory, command) in APPETITES.into_iter().skip(first).step_by(step).cycle() {
        sleep(Duration::from_millis(random.random_range(1000..6000))).await;
        if Instant::now() > world.ends_at {
            return;
        }
        let start = json!({"backend": "local", "image": "host", "cpus": 0.5, "memory": memory});
        let (started, _) = client.call(Method::POST, "/v1/sandboxes", start).await;
        let Some(id) = started.json()["id"].as_str().map(String::from) else { continue };
        let path = format!("/v1/sandboxes/{id}");
        let exec = json!({"command": command, "timeout_s": if memory == "64Mi" { 2 } else { 20 }});
        client.call(Method::POST, &format!("{path}/exec"), exec).await;
        let (stopped, _) = client.call(Method::DELETE, &path, Value::Null).await;
        client.count(appetite);
        if stopped.json()["end_reason"] == "evicted" {
            client.count("evictions");
        }
    }
}
