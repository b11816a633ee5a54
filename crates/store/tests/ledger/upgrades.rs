use jiff::Timestamp;
use sandgate_store::{Filter, Page, Store, StoreError};
use sqlx::{AnyConnection, Connection};

use crate::{database, empty_database, report, run};

/// The last migration of the version that wrote the fixture.
const FIXTURE_SCHEMA: i64 = 4;

#[tokio::test]
async fn the_first_versions_data_opens_whole() {
    let (url, _folder) = empty_database().await;
    let mut connection = AnyConnection::connect(&url).await.unwrap();
    sqlx::migrate!("../../migrations").run_to(FIXTURE_SCHEMA, &mut connection).await.unwrap();
    connection.close().await.unwrap();
    run(&url, include_str!("fixture.sql")).await;

    let store = Store::open(&url).await.unwrap();
    assert_eq!(store.deployment().await.unwrap().id.as_str(), "4fda275f48e10400bc2aea6c7c1892da");
    assert_eq!(store.keys().await.unwrap()[0].name, "team");
    let sandbox = store.sandboxes(&Filter::default(), &Page::ALL).await.unwrap().remove(0);
    assert_eq!((sandbox.meter.cost.nanos(), sandbox.history.len()), (9396, 5));
    let cost = store.cost(&report("label:run"), Timestamp::MAX).await.unwrap();
    assert_eq!(cost[&vec![Some("a".into())]].cost, sandbox.meter.cost);
    // It was paused, so it has two intervals.
    assert_eq!(cost[&vec![Some("a".into())]].sandboxes, 1);
    assert_eq!(
        store.cost(&report("backend"), Timestamp::MAX).await.unwrap()[&vec![Some("local".into())]]
            .sandboxes,
        1
    );
    let calls = store.latency(&report("")).await.unwrap()[&vec![]].calls();
    store.pack_latency(Timestamp::MAX).await.unwrap();
    assert_eq!(
        store.latency(&report("label:run")).await.unwrap()[&vec![Some("a".into())]].calls(),
        calls
    );
    assert_eq!(calls, store.operations(&sandbox.id, 100).await.unwrap().len() as u64);
    assert_eq!(store.snapshots(Some("team")).await.unwrap()[0].sandbox, Some(sandbox.id.clone()));
    assert_eq!(store.templates(Some("team"), "prepared").await.unwrap().len(), 1);
    let budgets = store.budgets(Some("sweep"), None, sandbox.state_since).await.unwrap();
    assert_eq!(budgets[0].spent, sandbox.meter.cost);
    assert_eq!(store.environments(Some("team"), Some("demo")).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_newer_database_is_refused() {
    let database = database().await;
    run(&database.url, "UPDATE _sqlx_migrations SET version = 9999 WHERE version = 1").await;
    assert!(matches!(Store::open(&database.url).await, Err(StoreError::Newer(9999))));
}
