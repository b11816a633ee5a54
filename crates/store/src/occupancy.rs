//! Who takes up room on the backends, and who waits for it.

use jiff::Timestamp;
use sandgate_model::State;
use sqlx::AnyConnection;

use crate::{Result, Store, in_time};

/// How many active sandboxes are alike in all the rest.
#[derive(Clone, Debug)]
pub struct Tally {
    pub owner: Option<String>,
    pub backend: String,
    pub state: State,
    pub pool: Option<String>,
    pub waits_for: Vec<String>,
    pub count: u32,
}

#[derive(Clone, Debug)]
pub struct Waiter {
    pub id: String,
    pub owner: Option<String>,
    pub waits_for: Vec<String>,
}

pub(crate) async fn tallies(connection: &mut AnyConnection) -> Result<Vec<Tally>> {
    type Row = (Option<String>, String, String, Option<String>, String, i64);
    let rows: Vec<Row> = sqlx::query_as(
        "SELECT owner, backend, state, pool, waits_for, COUNT(*) FROM sandboxes WHERE active = 1
         GROUP BY owner, backend, state, pool, waits_for",
    )
    .fetch_all(connection)
    .await?;
    let tally = |(owner, backend, state, pool, waits_for, count): Row| {
        let state = serde_json::from_value(state.into())?;
        Ok(Tally { owner, backend, state, pool, waits_for: names(&waits_for), count: count as u32 })
    };
    rows.into_iter().map(tally).collect()
}

impl Store {
    pub async fn tallies(&self) -> Result<Vec<Tally>> {
        tallies(&mut *self.reads.acquire().await?).await
    }

    /// With the stopped ones whose files are kept. `None` is the callers without a key.
    pub async fn count_paused(&self, owner: Option<&str>) -> Result<u64> {
        self.count_owned(
            "SELECT COUNT(*) FROM sandboxes WHERE check_at IS NOT NULL AND active = 0 AND COALESCE(owner, '') = $1",
            owner,
        )
        .await
    }

    pub(crate) async fn count_owned(
        &self,
        query: &'static str,
        owner: Option<&str>,
    ) -> Result<u64> {
        let count = sqlx::query_scalar::<_, i64>(query).bind(owner.unwrap_or_default());
        Ok(in_time(count.fetch_one(&self.reads)).await?.unsigned_abs())
    }

    /// The queue. Keys that were admitted least lately come first, counting sandboxes that ran after
    /// `since`; and of each key, the oldest.
    pub async fn waiters(&self, since: Timestamp) -> Result<Vec<Waiter>> {
        let rows: Vec<(String, Option<String>, String)> = sqlx::query_as(
            "SELECT id, owner, waits_for FROM sandboxes LEFT JOIN (
                 SELECT owner AS served, MAX(started_at) AS served_at FROM cost_intervals
                 WHERE closed_at >= $1 GROUP BY owner) AS turns ON served = owner
             WHERE state = 'queued' ORDER BY COALESCE(served_at, 0), created_at, id",
        )
        .bind(since.as_millisecond())
        .fetch_all(&self.reads)
        .await?;
        let waiter =
            |(id, owner, list): (_, _, String)| Waiter { id, owner, waits_for: names(&list) };
        Ok(rows.into_iter().map(waiter).collect())
    }
}

fn names(list: &str) -> Vec<String> {
    list.split_terminator(',').map(String::from).collect()
}
