use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use sandgate_model::Sandbox;
use sandgate_store::{Batch, Operation, Report};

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
