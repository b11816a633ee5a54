//! Rollups: latency histograms that are kept after the rows of single operations have expired.
//!
//! Each call is counted at three levels (hourly, daily and detailed), so that a typical report
//! reads few rows. Images and labels can differ for every sandbox, so only the detailed level has
//! them. Its finished days are compacted into packs (see [`crate::pack`]).

use std::collections::{BTreeMap, HashMap};

use futures::TryStreamExt;
use jiff::Timestamp;
use sha2::{Digest, Sha256};
use sqlx::{AnyConnection, AssertSqlSafe};

use crate::{Histogram, Result, Series, Store, pack::Pack, report::MILLIS_PER_DAY};

pub(crate) const HOURLY: &str = "hour";
pub(crate) const DAILY: &str = "day";
pub(crate) const DETAILED: &str = "detailed";
const ROWS_IN_A_PACK: u32 = 30_000;

#[derive(sqlx::FromRow)]
pub(crate) struct LatencyRow {
    pub(crate) period_start: i64,
    pub(crate) series: String,
    pub(crate) operation: String,
    pub(crate) histogram: String,
}

/// Additions to rows of `latency`, by id. Sorted, so that replicas lock rows in the same order.
#[derive(Default)]
pub(crate) struct Rollups(BTreeMap<String, Rollup>);

struct Rollup {
    /// `level, period_start, series, operation, owner`
    columns: (&'static str, i64, String, &'static str, Option<String>),
    histogram: Histogram,
}

impl Rollups {
    pub(crate) fn add(
        &mut self,
        hour: i64,
        series: &Series,
        operation: &'static str,
        calls: &Histogram,
    ) -> Result<()> {
        let day = hour - hour % MILLIS_PER_DAY;
        let coarse = series.without_details();
        for (level, start, series) in
            [(HOURLY, hour, &coarse), (DAILY, day, &coarse), (DETAILED, day, series)]
        {
            let columns =
                (level, start, serde_json::to_string(series)?, operation, series.owner.clone());
            let id = hex::encode(&Sha256::digest(serde_json::to_vec(&columns)?)[..16]);
            let rollup =
                self.0.entry(id).or_insert(Rollup { columns, histogram: Histogram::default() });
            rollup.histogram.merge(calls);
        }
        Ok(())
    }
}

impl Store {
    /// Moves the detailed rows of the days before `now` into packs. Calls that are recorded late make new
    /// rows, and so another pack.
    pub async fn pack_latency(&self, now: Timestamp) -> Result<()> {
        let oldest = "SELECT period_start FROM latency WHERE level = $1 AND period_start <= $2
                      ORDER BY period_start LIMIT 1";
        let yesterday = now.as_millisecond() - MILLIS_PER_DAY;
        let find = || sqlx::query_scalar(oldest).bind(DETAILED).bind(yesterday);
        while let Some(day) = find().fetch_optional(&self.reads).await?
            && self.pack_part_of(day).await?
        {}
        Ok(())
    }

    /// Packs some of the day's rows. Returns false if none is left that another replica has not locked.
    async fn pack_part_of(&self, day: i64) -> Result<bool> {
        let take = format!(
            "DELETE FROM latency WHERE id IN (
                 SELECT id FROM latency WHERE level = $1 AND period_start = $2 LIMIT {ROWS_IN_A_PACK} {})
             RETURNING period_start, series, operation, histogram",
            self.skip_locked()
        );
        let take = sqlx::query_as::<_, LatencyRow>(AssertSqlSafe(take));
        let mut transaction = self.writes.begin().await?;
        let mut calls = HashMap::<Series, Vec<_>>::new();
        let mut rows = take.bind(DETAILED).bind(day).fetch(&mut *transaction);
        while let Some(LatencyRow { series, operation, histogram, .. }) = rows.try_next().await? {
            let operations = calls.entry(serde_json::from_str(&series)?).or_default();
            operations.push((operation, serde_json::from_str(&histogram)?));
        }
        drop(rows);
        if calls.is_empty() {
            return Ok(false);
        }
        let Pack { texts, numbers } = Pack::of(calls);
        sqlx::query("INSERT INTO latency_packs VALUES ($1, $2, $3)")
            .bind(day)
            .bind(serde_json::to_string(&texts)?)
            .bind(numbers)
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await?;
        Ok(true)
    }

    pub(crate) async fn merge_rollups(
        &self,
        transaction: &mut AnyConnection,
        mut rollups: Rollups,
    ) -> Result<()> {
        let rows = self.json_rows("$1");
        // Makes the rows that are missing, and locks and reads them all. Without a WHERE, SQLite takes
        // the ON for the start of a join.
        let lock = format!(
            "INSERT INTO latency
             SELECT value->>0, value->1->>0, CAST(value->1->>1 AS BIGINT), value->1->>2, value->1->>3, value->1->>4, ''
             FROM {rows} WHERE TRUE
             ON CONFLICT (id) DO UPDATE SET operation = excluded.operation RETURNING id, histogram"
        );
        let wanted = Vec::from_iter(rollups.0.iter().map(|(id, rollup)| (id, &rollup.columns)));
        let stored: Vec<(String, String)> = sqlx::query_as(AssertSqlSafe(lock))
            .bind(serde_json::to_string(&wanted)?)
            .fetch_all(&mut *transaction)
            .await?;

        let mut merged = Vec::new();
        for (id, stored) in stored {
            let Some(Rollup { mut histogram, .. }) = rollups.0.remove(&id) else { continue };
            if !stored.is_empty() {
                histogram.merge(&serde_json::from_str(&stored)?);
            }
            merged.push((id, serde_json::to_string(&histogram)?));
        }
        let write = format!(
            "UPDATE latency SET histogram = merged.value->>1 FROM {rows} AS merged WHERE latency.id = merged.value->>0"
        );
        sqlx::query(AssertSqlSafe(write))
            .bind(serde_json::to_string(&merged)?)
            .execute(transaction)
            .await?;
        Ok(())
    }
}
