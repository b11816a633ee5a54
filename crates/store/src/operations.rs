//! The record of every call, written in batches.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use sandgate_model::SandboxId;
use sqlx::AssertSqlSafe;

use crate::{
    Histogram, QueryTimeout, Result, Series, Store, report::MILLIS_PER_HOUR, rollups::Rollups, time,
};

/// Caps a batch's memory during a long database outage. Further operations are counted only in the
/// histograms.
const MAX_RAW_ROWS: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Operation {
    pub at: Timestamp,
    pub sandbox: SandboxId,
    pub series: Arc<Series>,
    pub kind: &'static str,
    /// The cause, if the operation failed. A non-zero exit code is not a failure.
    pub error: Option<&'static str>,
    pub duration: Duration,
    pub bytes: u64,
}

impl Operation {
    pub fn outcome(&self) -> &'static str {
        self.error.unwrap_or("ok")
    }
}

/// An operation as it is read back.
#[derive(Clone, Debug)]
pub struct PastOperation {
    pub at: Timestamp,
    pub kind: String,
    pub outcome: String,
    pub duration: Duration,
    pub bytes: u64,
}

/// Operations that are written together. Retrying the write does not store them twice.
pub struct Batch {
    id: u128,
    raw: Vec<Operation>,
    /// By hour, series and kind.
    histograms: HashMap<(i64, Arc<Series>, &'static str), Histogram>,
}

impl Default for Batch {
    fn default() -> Self {
        Self { id: rand::random(), raw: Vec::new(), histograms: HashMap::new() }
    }
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.histograms.is_empty()
    }

    pub fn add(&mut self, operation: Operation) {
        let hour = operation.at.as_millisecond() / MILLIS_PER_HOUR * MILLIS_PER_HOUR;
        let histogram = self.histograms.entry((hour, operation.series.clone(), operation.kind));
        histogram.or_default().record(operation.duration, operation.error);
        if self.raw.len() < MAX_RAW_ROWS {
            self.raw.push(operation);
        }
    }
}

impl Store {
    pub async fn write_operations(&self, batch: &Batch, now: Timestamp) -> Result<()> {
        self.run_slow_query(self.write_batch(batch, now)).await
    }

    async fn write_batch(&self, batch: &Batch, now: Timestamp) -> Result<()> {
        let raw = Vec::from_iter(batch.raw.iter().map(|operation| {
            let Operation { at, sandbox, series, kind, duration, bytes, .. } = operation;
            let micros = duration.as_micros() as u64;
            (
                at.as_millisecond(),
                sandbox,
                &series.backend,
                kind,
                operation.outcome(),
                micros,
                bytes,
            )
        }));
        let mut rollups = Rollups::default();
        for ((hour, series, kind), histogram) in &batch.histograms {
            rollups.add(*hour, series, kind, histogram)?;
        }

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
        let insert = format!(
            "INSERT INTO operations
             SELECT CAST(value->>0 AS BIGINT), value->>1, value->>2, value->>3, value->>4,
                    CAST(value->>5 AS BIGINT), CAST(value->>6 AS BIGINT)
             FROM {}",
            self.json_rows("$1")
        );
        sqlx::query(AssertSqlSafe(insert))
            .bind(serde_json::to_string(&raw)?)
            .execute(&mut *transaction)
            .await?;
        self.merge_rollups(&mut transaction, rollups).await?;
        Ok(transaction.commit().await?)
    }

    /// A sandbox's latest operations, oldest first.
    pub async fn operations(&self, id: &SandboxId, limit: u32) -> Result<Vec<PastOperation>> {
        #[derive(sqlx::FromRow)]
        struct Row {
            at: i64,
            operation: String,
            outcome: String,
            duration_us: i64,
            bytes: i64,
        }
        let rows: Vec<Row> = sqlx::query_as(
            "SELECT at, operation, outcome, duration_us, bytes FROM operations
             WHERE sandbox_id = $1 ORDER BY at DESC LIMIT $2",
        )
        .bind(id.as_str())
        .bind(i64::from(limit))
        .fetch_all(&self.reads)
        .with_timeout()
        .await?;
        let operations =
            rows.into_iter().rev().map(|Row { at, operation, outcome, duration_us, bytes }| {
                PastOperation {
                    at: time(at),
                    kind: operation,
                    outcome,
                    duration: Duration::from_micros(duration_us.unsigned_abs()),
                    bytes: bytes.unsigned_abs(),
                }
            });
        Ok(operations.collect())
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
