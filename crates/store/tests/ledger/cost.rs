use std::time::Duration;

use jiff::Timestamp;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use sandgate_model::{
    Money, Phase, Rate, Sandbox, Start,
    lifecycle::{self, Event},
};
use sandgate_store::{Interval, Report, Store};

use crate::{HOUR, apply, database, insert, midnight, report, sandbox};

#[tokio::test]
async fn a_label_reports_what_its_sandbox_cost() {
    let database = database().await;
    let (store, mut sandbox) = (&database.store, sandbox(midnight()));
    sandbox.tags.labels.insert("run".into(), "a".into());
    insert(store, &sandbox).await;
    store.add_busy_time(&sandbox.id, Duration::from_secs(25)).await.unwrap();
    let stop =
        |sandbox: &mut Sandbox| apply(sandbox, Event::Stop, midnight() + Duration::from_secs(100));
    let stopped = store.update_sandbox(&sandbox.id, stop).await.unwrap().unwrap();
    assert_eq!(stopped.meter.cost.dollars(), 0.0046);

    let rows = store.cost(&report("label:run"), Timestamp::MAX).await.unwrap();
    let row = &rows[&vec![Some("a".into())]];
    assert_eq!((row.sandboxes, row.vcpu_seconds, row.gib_seconds), (1, 200.0, 400.0));
    assert_eq!((row.cost.dollars(), row.idle_cost.dollars()), (0.0046, 0.00345));
}

/// After this many milliseconds, the sandbox pauses, or resumes at this price on one of two backends.
type Step = (u64, i64);

/// Plays one sandbox's history, and returns it.
async fn play(store: &Store, owner: &str, tag: u8, steps: &[Step], stops: bool) -> Sandbox {
    let mut at = midnight();
    let mut sandbox =
        Sandbox { owner: Some(owner.into()), image: format!("image{}", tag % 2), ..sandbox(at) };
    sandbox.tags.experiment = (tag > 0).then(|| format!("experiment{tag}"));
    sandbox.tags.labels.extend((tag > 1).then(|| ("run".into(), tag.to_string())));
    insert(store, &sandbox).await;
    for (index, (wait, price)) in steps.iter().enumerate() {
        at += Duration::from_millis(*wait);
        let step = |sandbox: &mut Sandbox| match sandbox.phase {
            _ if stops && index + 1 == steps.len() => apply(sandbox, Event::Stop, at),
            Phase::Paused => {
                sandbox.placement.backend = format!("backend{}", price % 2);
                let rate = Rate { per_hour: Money::from_nanos(*price) };
                apply(sandbox, Event::Admit { start: Start::Resume, rate }, at);
            }
            _ => {
                let attempt = Box::new(sandbox.clone());
                apply(sandbox, Event::StartFinished { attempt, outcome: Ok(()) }, at);
                let paused = Event::about(sandbox, lifecycle::Report::Paused { detail: None });
                apply(sandbox, paused, at);
            }
        };
        sandbox = store.update_sandbox(&sandbox.id, step).await.unwrap().unwrap();
    }
    sandbox
}

#[test]
fn every_grouping_and_every_split_adds_up_to_the_receipts() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let database = runtime.block_on(database());
    let (store, now) = (&database.store, midnight() + 300 * HOUR);
    let config = ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let history = (
        0..4u8,
        vec((prop_oneof![0..100_000u64, 0..150_000_000u64], 0..400_000_000_000i64), 0..6),
        any::<bool>(),
    );
    proptest!(config, |(histories in vec(history, 1..5), split in prop_oneof![0..200_000u64, 0..900_000_000u64])| runtime.block_on(async {
        let owner = sandgate_model::SandboxId::random().to_string();
        let (mut receipts, mut lives) = (Money::default(), Vec::new());
        for (tag, steps, stops) in &histories {
            let sandbox = play(store, &owner, *tag, steps, *stops).await;
            receipts = receipts + sandbox.meter.cost_at(now);
            lives.push(store.intervals(&sandbox.id).await.unwrap());
        }
        let total = async |report: Report| -> Money {
            let rows = store.cost(&Report { owner: Some(owner.clone()), ..report }, now).await.unwrap();
            rows.values().map(|row| row.cost).sum()
        };
        for group_by in ["", "backend", "key,user", "experiment", "image", "label:run", "day", "hour,experiment", "label:run,day,hour"] {
            assert_eq!(total(report(group_by)).await, receipts, "by {group_by}");
        }
        let all = store.cost(&Report { owner: Some(owner.clone()), ..report("") }, now).await.unwrap();
        assert_eq!(all[&vec![]].sandboxes, histories.len() as u64);
        let split = midnight() + Duration::from_millis(split);
        let (before, after) = (Report { to: split, ..report("day") }, Report { from: split, ..report("") });
        assert_eq!(total(before).await + total(after).await, receipts);

        let rows = store.cost(&Report { owner: Some(owner.clone()), from: split, ..report("backend,day") }, now).await.unwrap();
        for (group, row) in rows {
            let day: Timestamp = format!("{}T00:00Z", group[1].as_ref().unwrap()).parse().unwrap();
            let ran_then = |it: &Interval| {
                let since = day.max(split);
                Some(&it.backend) == group[0].as_ref()
                    && it.started_at < day + 24 * HOUR
                    && (it.started_at >= since || it.ended_at.unwrap_or(now) > since)
            };
            assert_eq!(row.sandboxes, lives.iter().filter(|life| life.iter().any(ran_then)).count() as u64, "{group:?}");
        }
    }));
}
