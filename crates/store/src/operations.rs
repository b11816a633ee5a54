//! The record of every call, written in batches.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use sandgate_model::SandboxId;
use sqlx::AssertSqlSafe;

use crate::{
    Result, Series, Store,
    latency::{Counts, bucket_of},
    report::MILLIS_PER_HOUR,
};

/// Past this many in one batch, which takes a database that is away for long, operations go into
/// the histograms alone.
const MAX_RAW_ROWS: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Operation {
    pub at: Timestamp,
    pub sandbox: SandboxId,
    pub series: Arc<Series>,
    pub kind: &'static str,
    pub outcome: &'static str,
    /// A fault, as opposed to a command that merely exited with a status other than 0.
    pub failed: bool,
    pub duration: Duration,
    pub bytes: u64,
}

/// Operations that are written together, and only once however often that is tried.
pub struct Batch {
    id: u128,
    raw: Vec<Operation>,
    /// By hour, series, kind and bucket. Sorted, so that replicas lock rows in the same order.
    histograms: BTreeMap<(i64, Arc<Series>, &'static str, i64), Counts>,
}

impl Default for Batch {
    fn default() -> Self {
        Self { id: rand::random(), raw: Vec::new(), histograms: BTreeMap::new() }
    }
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.histograms.is_empty()
    }

    pub fn add(&mut self, operation: Operation) {
        let hour = operation.at.as_millisecond() / MILLIS_PER_HOUR * MILLIS_PER_HOUR;
        let key = (hour, operation.series.clone(), operation.kind, bucket_of(operation.duration));
        let counts = self.histograms.entry(key).or_default();
        counts.calls += 1;
        counts.errors += i64::from(operation.failed);
        if self.raw.len() < MAX_RAW_ROWS {
            self.raw.push(operation);
        }
    }

    fn raw_json(&self) -> serde_json::Result<String> {
        serde_json::to_string(&Vec::from_iter(self.raw.iter().map(|operation| {
            let Operation { at, sandbox, series, kind, outcome, duration, bytes, .. } = operation;
            let micros = duration.as_micros() as u64;
            (at.as_millisecond(), sandbox, &series.backend, kind, outcome, micros, bytes)
        })))
    }

    fn histograms_json(&self) -> serde_json::Result<String> {
        serde_json::to_string(&Vec::from_iter(self.histograms.iter().map(|(key, counts)| {
            let (hour, series, kind, bucket) = key;
            let Series { owner, experiment, backend } = &**series;
            (hour, owner, experiment, backend, kind, bucket, counts.calls, counts.errors)
        })))
    }
}

impl Store {
    pub async fn write_operations(&self, batch: &Batch, now: Timestamp) -> Result<()> {
        let mut transaction = self.writes.begin().await?;
        let first_time =
            sqlx::query("INSERT INTO operation_batches VALUES ($1, $2) ON CONFLICT DO NOTHING")
                .bind(batch.id.to_string())
                .bind(now.as_millisecond())
                .execute(&mut *transaction)
                .await?;
        if first_time.rows_affected() == 0 {
            return Ok(());
        }

        let rows = self.json_rows("$1");
        let raw = format!(
            "INSERT INTO operations
             SELECT CAST(value->>0 AS BIGINT), value->>1, value->>2, value->>3, value->>4,
                    CAST(value->>5 AS BIGINT), CAST(value->>6 AS BIGINT)
             FROM {rows}"
        );
        // Without a WHERE, SQLite takes the ON for the start of a join.
        let histograms = format!(
            "INSERT INTO latency
             SELECT CAST(value->>0 AS BIGINT), value->>1, value->>2, value->>3, value->>4,
                    CAST(value->>5 AS BIGINT), CAST(value->>6 AS BIGINT), CAST(value->>7 AS BIGINT)
             FROM {rows} WHERE TRUE
             ON CONFLICT (hour, owner, experiment, backend, operation, bucket) DO UPDATE
             SET calls = latency.calls + excluded.calls, errors = latency.errors + excluded.errors"
        );
        for (insert, json) in [(raw, batch.raw_json()?), (histograms, batch.histograms_json()?)] {
            sqlx::query(AssertSqlSafe(insert)).bind(json).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn expire_operations(&self, before: Timestamp) -> Result<()> {
        for delete in
            ["DELETE FROM operations WHERE at < $1", "DELETE FROM operation_batches WHERE at < $1"]
        {
            sqlx::query(delete).bind(before.as_millisecond()).execute(&self.writes).await?;
        }
        Ok(())
    }
}
