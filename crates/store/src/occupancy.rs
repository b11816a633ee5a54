//! Counts of active and queued sandboxes, for enforcing caps.

use jiff::Timestamp;
use sandgate_model::scheduling::Tally;
use sqlx::AnyConnection;

use crate::{QueryTimeout, Result, Store};

#[derive(Clone, Debug)]
pub struct Waiter {
    pub id: String,
    pub owner: Option<String>,
    pub waits_for: Vec<String>,
}

pub(crate) async fn tallies(connection: &mut AnyConnection) -> Result<Vec<Tally>> {
    #[derive(sqlx::FromRow)]
    struct Row {
        owner: Option<String>,
        backend: String,
        state: String,
        pool: Option<String>,
        waits_for: String,
        count: i64,
    }
    let rows: Vec<Row> = sqlx::query_as(
        "SELECT owner, backend, state, pool, waits_for, COUNT(*) AS count FROM sandboxes WHERE active = 1
         GROUP BY owner, backend, state, pool, waits_for",
    )
    .fetch_all(connection)
    .await?;
    let tally = |Row { owner, backend, state, pool, waits_for, count }| {
        let state = serde_json::from_value(state.into())?;
        Ok(Tally { owner, backend, state, pool, waits_for: names(&waits_for), count: count as u32 })
    };
    rows.into_iter().map(tally).collect()
}

impl Store {
    pub async fn tallies(&self) -> Result<Vec<Tally>> {
        tallies(&mut *self.reads.acquire().await?).with_timeout().await
    }

    /// Counts the owner's paused sandboxes, and stopped ones whose files are kept. `None` means
    /// callers without a key.
    pub async fn count_paused(&self, owner: Option<&str>) -> Result<u64> {
        self.count_owned(
            "SELECT COUNT(*) FROM sandboxes WHERE has_machine = 1 AND check_at IS NOT NULL AND active = 0 AND COALESCE(owner, '') = $1",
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
        Ok(count.fetch_one(&self.reads).with_timeout().await?.unsigned_abs())
    }

    /// The queued sandboxes. The key whose last admission is longest ago comes first, going by the
    /// sandboxes that ran after `since`. Within a key, the oldest sandbox comes first.
    pub async fn waiters(&self, since: Timestamp) -> Result<Vec<Waiter>> {
        #[derive(sqlx::FromRow)]
        struct Row {
            id: String,
            owner: Option<String>,
            waits_for: String,
        }
        let rows: Vec<Row> = sqlx::query_as(
            "SELECT id, owner, waits_for FROM sandboxes LEFT JOIN (
                 SELECT owner AS served, MAX(started_at) AS served_at FROM cost_intervals
                 WHERE closed_at >= $1 GROUP BY owner) AS turns ON served = owner
             WHERE state = 'queued' ORDER BY COALESCE(served_at, 0), created_at, id",
        )
        .bind(since.as_millisecond())
        .fetch_all(&self.reads)
        .with_timeout()
        .await?;
        let waiter =
            |Row { id, owner, waits_for }| Waiter { id, owner, waits_for: names(&waits_for) };
        Ok(rows.into_iter().map(waiter).collect())
    }
}

fn names(list: &str) -> Vec<String> {
    list.split_terminator(',').map(String::from).collect()
}
