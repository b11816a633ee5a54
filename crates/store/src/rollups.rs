//! Keeps the histograms that outlive single operations' rows.
//!
//! Each call is counted at three levels, so that a usual report reads few rows. Images and labels can
//! differ for every sandbox, so only the last level tells them apart.

use std::collections::BTreeMap;

use sandgate_model::{Sandbox, Tags};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use sqlx::{AnyConnection, AssertSqlSafe};

use crate::{Histogram, Result, Store, report::MILLIS_PER_DAY};

pub(crate) const HOURLY: &str = "hour";
pub(crate) const DAILY: &str = "day";
pub(crate) const DETAILED: &str = "detailed";

/// What latency can be grouped by, apart from operation and time.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Series {
    pub backend: String,
    pub(crate) owner: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) experiment: Option<String>,
    pub(crate) image: Option<String>,
    pub(crate) labels: sandgate_model::Labels,
}

impl From<&Sandbox> for Series {
    fn from(sandbox: &Sandbox) -> Self {
        let Tags { user, experiment, labels, .. } = sandbox.tags.clone();
        let (backend, owner) = (sandbox.placement.backend.clone(), sandbox.owner.clone());
        Self { backend, owner, user, experiment, image: Some(sandbox.image.clone()), labels }
    }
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
        let coarse = Series { image: None, labels: Default::default(), ..series.clone() };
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
