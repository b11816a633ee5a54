use std::time::Duration;

use jiff::Timestamp;
use sandgate_model::{Budget, BudgetPeriod, Money, Sandbox, lifecycle::Event};
use sandgate_store::Report;

use crate::{HOUR, apply, database, insert, report, sandbox};

#[tokio::test]
async fn spending_agrees_with_the_report_however_often_it_is_settled() {
    let database = database().await;
    let (store, today) = (&database.store, Timestamp::now());
    let sandboxes = [90, 50, 30, 2].map(|hours| sandbox(today - hours * HOUR));
    for sandbox in &sandboxes {
        insert(store, sandbox).await;
    }
    for period in [BudgetPeriod::Total, BudgetPeriod::Day, BudgetPeriod::Month] {
        let budget = Budget { name: period.to_string(), period, ..Budget::default() };
        store.put_budget(&budget, today).await.unwrap();
    }
    let check = async |now: Timestamp| {
        for standing in store.budgets(None, None, now).await.unwrap() {
            let from = standing.budget.period.start(now);
            let rows = store.cost(&Report { from, ..report("") }, now).await.unwrap();
            let reported: Money = rows.values().map(|row| row.cost).sum();
            assert_eq!(standing.spent, reported, "{} at {now}", standing.budget);
        }
    };

    // Each stop is recorded after settling, but dated before it. The last sandbox keeps running.
    for (sandbox, hours_ago) in sandboxes.iter().zip([60, 1, 0]) {
        store.settle_budgets(Timestamp::now()).await.unwrap();
        let end = |sandbox: &mut Sandbox| apply(sandbox, Event::Stop, today - hours_ago * HOUR);
        store.update_sandbox(&sandbox.id, end).await.unwrap();
        check(Timestamp::now()).await;
    }
    for later in [Duration::from_secs(300), HOUR, 24 * HOUR, 800 * HOUR] {
        check(today + later).await;
        store.settle_budgets(today + later).await.unwrap();
        check(today + later).await;
    }
}
