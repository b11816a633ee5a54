//! Where starts go and whether they are let in: routing, failover, caps, the queue, budgets and pools.

mod budgets;
mod cluster;
mod failover;
mod pools;
mod queue;
mod routing;

use sandgate_harness::{Builder, Client, Gateway, Reply, Sandbox, Value, eventually, json};
use tokio::task::JoinHandle;

/// A local backend on which a default sandbox costs this many dollars a second.
fn local(name: &str, usd_per_second: u32, settings: &str) -> String {
    let price = format!("price = {{ vcpu_hour = {}, gib_hour = 0 }}", usd_per_second * 3600);
    format!("[backends.{name}]\nkind = 'local'\n{price}\n{settings}\n")
}

fn with(backends: &[String]) -> Builder {
    Gateway::builder().backends(&backends.concat())
}

/// The body of a start.
fn asking(mut fields: Value) -> Value {
    if fields["image"].is_null() {
        fields["image"] = "host".into();
    }
    fields
}

async fn start(client: &Client, fields: Value) -> Reply {
    client.post("/v1/sandboxes", asking(fields)).await
}

async fn dry_run(client: &Client, fields: Value) -> Reply {
    client.post("/v1/placements", asking(fields)).await
}

async fn list(client: &Client, query: &str) -> Vec<Value> {
    let page = client.get(&format!("/v1/sandboxes?limit=1000&{query}")).await.ok();
    page["sandboxes"].as_array().unwrap().clone()
}

/// Sends a start, and returns once it is in the queue.
async fn enqueue(client: &Client, mut fields: Value) -> (Sandbox, JoinHandle<Reply>) {
    let mark = rand::random::<u64>().to_string();
    fields["labels"] = json!({"mark": mark});
    let sender = client.clone();
    let reply = tokio::spawn(async move { start(&sender, fields).await });
    let query = format!("state=queued&label=mark%3D{mark}");
    eventually("it is queued", async || !list(client, &query).await.is_empty()).await;
    (client.attach(&list(client, &query).await[0]["id"]), reply)
}

/// As `backend verdict, backend verdict`.
fn route(placed: &Value) -> String {
    let step = |step: &Value| format!("{} {}", step["backend"], step["verdict"]).replace('"', "");
    Vec::from_iter(placed["route"].as_array().unwrap().iter().map(step)).join(", ")
}

/// The most sandboxes with this in their cost intervals that ever ran at once.
async fn most_at_once(gateway: &Gateway, condition: &str) -> i64 {
    let overlaps = format!(
        "WITH runs AS (SELECT * FROM cost_intervals WHERE {condition})
         SELECT MAX((SELECT COUNT(*) FROM runs AS other WHERE other.started_at <= runs.started_at
                     AND COALESCE(other.ended_at, runs.started_at + 1) > runs.started_at)) FROM runs"
    );
    gateway.count(&overlaps).await
}

fn dollars(amount: &Value) -> f64 {
    amount.as_f64().unwrap()
}
