use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use sandgate_model::Sandbox;
use sandgate_store::{Batch, Operation, Report};
use sqlx::{AnyConnection, Connection};

use crate::{HOUR, database, midnight, report, sandbox};

fn batch(sandbox: &Sandbox, times: impl IntoIterator<Item = Timestamp>) -> Batch {
    let (mut batch, series) = (Batch::default(), Arc::new(sandbox.into()));
    for (index, at) in times.into_iter().enumerate() {
        let (sandbox, series) = (sandbox.id.clone(), Arc::clone(&series));
        let (error, duration) = ((index == 0).then_some("timeout"), Duration::from_millis(5));
        batch.add(Operation { at, sandbox, series, kind: "execute", error, duration, bytes: 1 });
    }
    batch
}

#[tokio::test]
async fn a_batch_counts_once_and_outlives_its_rows() {
    let database = database().await;
    let (store, mut sandbox) = (&database.store, sandbox(midnight()));
    sandbox.tags.labels.insert("quote\"".into(), "é".into());
    let (first, second) = (batch(&sandbox, [midnight(); 3]), batch(&sandbox, [midnight(); 2]));
    for batch in [&first, &second, &first] {
        store.write_operations(batch, midnight()).await.unwrap();
    }
    assert_eq!(store.operations(&sandbox.id, 100).await.unwrap().len(), 5);

    store.expire_operations(midnight() + HOUR).await.unwrap();
    assert!(store.operations(&sandbox.id, 100).await.unwrap().is_empty());
    for (group_by, value) in
        [("operation", "execute"), ("label:quote\"", "é"), ("day", "2027-01-01")]
    {
        let calls = &store.latency(&report(group_by)).await.unwrap()[&vec![Some(value.into())]];
        assert_eq!((calls.calls(), calls.errors["timeout"]), (5, 2));
    }
}

#[tokio::test]
async fn a_period_counts_each_of_its_hours_once() {
    let database = database().await;
    let hourly = batch(&sandbox(midnight()), (0..96).map(|hour| midnight() + hour * HOUR));
    database.store.write_operations(&hourly, midnight()).await.unwrap();
    for (from, to) in [(0, 96), (5, 7), (23, 25), (24, 48), (3, 77)] {
        let report =
            Report { from: midnight() + from * HOUR, to: midnight() + to * HOUR, ..report("") };
        assert_eq!(
            database.store.latency(&report).await.unwrap()[&vec![]].calls(),
            u64::from(to - from)
        );
    }
}

#[tokio::test]
async fn packing_changes_no_report_also_when_replicas_race_or_calls_come_late() {
    let (plain, packed) = (database().await, database().await);
    let mut random = SmallRng::seed_from_u64(1);
    let today = midnight() + 50 * HOUR;
    for _ in 0..2 {
        let mut batch = Batch::default();
        for _ in 0..100 {
            // Some values are also the names of dimensions.
            let mut pick = || {
                [None, Some("a"), Some("key"), Some("")][random.random_range(0..4)]
                    .map(String::from)
            };
            let mut sandbox =
                Sandbox { owner: pick(), image: pick().unwrap_or_default(), ..sandbox(midnight()) };
            sandbox.tags.labels.extend(pick().zip(pick()));
            let series = Arc::new((&sandbox).into());
            for _ in 0..random.random_range(1..100) {
                batch.add(Operation {
                    at: midnight() + random.random_range(0..3) * 24 * HOUR,
                    sandbox: sandbox.id.clone(),
                    series: Arc::clone(&series),
                    kind: ["execute", "read_file"][random.random_range(0..2)],
                    error: random.random_ratio(1, 50).then_some("timeout"),
                    duration: Duration::from_micros(1 << random.random_range(0..32)),
                    bytes: 0,
                });
            }
        }
        plain.store.write_operations(&batch, today).await.unwrap();
        packed.store.write_operations(&batch, today).await.unwrap();
        tokio::try_join!(packed.store.pack_latency(today), packed.store.pack_latency(today))
            .unwrap();
    }
    let mut connection = AnyConnection::connect(&packed.url).await.unwrap();
    let days = sqlx::query_scalar(
        "SELECT COUNT(DISTINCT period_start) FROM latency WHERE level = 'detailed'",
    );
    assert_eq!(days.fetch_one(&mut connection).await.ok(), Some(1i64));

    for group_by in ["image", "label:a,operation", "day,label:key,key,user", "image,backend,image"]
    {
        for (owner, from) in [(None, 0), (Some("key"), 24), (Some("nobody"), 0)] {
            let report = Report {
                owner: owner.map(String::from),
                from: midnight() + from * HOUR,
                ..report(group_by)
            };
            let expected = plain.store.latency(&report).await.unwrap();
            assert_eq!(expected.is_empty(), owner == Some("nobody"));
            assert_eq!(packed.store.latency(&report).await.unwrap(), expected, "{report:?}");
        }
    }
}
