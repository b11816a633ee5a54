//! Lists and reports whose query is under way when Postgres stops answering.

use std::time::Duration;

use sandgate_harness::{eventually, json, within};

use crate::{
    database::{Condition, Database},
    on_local,
};

/// `table` is one that the route reads. `{id}` in `route` stands for a sandbox's id.
async fn gets_an_answer(route: &str, table: &str) {
    let mut gateway = on_local().start().await;
    let database = Database::interpose(&mut gateway);
    let route = route.replace("{id}", &gateway.sandbox().await.id);
    gateway.put("/v1/budgets/team", json!({"limit_usd": 1000})).await.ok();
    gateway.get(&route).await.ok();

    // The lock holds the query in Postgres until the connection has gone silent.
    let mut lock_holder = gateway.database().await;
    let lock = sqlx::AssertSqlSafe(format!("BEGIN; LOCK TABLE {table}"));
    sqlx::raw_sql(lock).execute(&mut lock_holder).await.unwrap();
    let fall_silent = async {
        let waiting = "SELECT COUNT(*) FROM pg_stat_activity
                       WHERE datname = current_database() AND wait_event_type = 'Lock'";
        eventually("a query waits", async || gateway.count(waiting).await > 0).await;
        // That may be a background job's query, so give the request time to send its own.
        tokio::time::sleep(Duration::from_secs(2)).await;
        database.set(Condition::Hanging);
        drop(lock_holder);
    };
    let request = within(Duration::from_secs(45), "the gateway answers", gateway.get(&route));
    tokio::join!(request, fall_silent).0.problem(503, "database_unavailable");
}

#[tokio::test]
async fn the_list_of_sandboxes_gets_an_answer() {
    gets_an_answer("/v1/sandboxes", "sandboxes").await;
}

#[tokio::test]
async fn the_cost_report_gets_an_answer() {
    gets_an_answer("/v1/usage/cost", "cost_intervals").await;
}

#[tokio::test]
async fn the_latency_report_gets_an_answer() {
    gets_an_answer("/v1/usage/latency", "latency").await;
}

#[tokio::test]
async fn a_receipt_gets_an_answer() {
    gets_an_answer("/v1/sandboxes/{id}/receipt", "operations").await;
}

#[tokio::test]
async fn the_list_of_budgets_gets_an_answer() {
    gets_an_answer("/v1/budgets", "budgets").await;
}

#[tokio::test]
async fn the_list_of_snapshots_gets_an_answer() {
    gets_an_answer("/v1/snapshots", "snapshots").await;
}
