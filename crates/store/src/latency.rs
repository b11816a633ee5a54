//! The latency report, from histograms whose buckets grow by 2%, so that a percentile is within 1%.

use std::{collections::BTreeMap, time::Duration};

use futures::TryStreamExt;
use sandgate_model::Sandbox;
use sqlx::{AssertSqlSafe, Row};

use crate::{
    Dimension, Group, Report, Result, Store,
    report::{MILLIS_PER_DAY, MILLIS_PER_HOUR, day_of},
};

const GROWTH: f64 = 1.02;

/// What latency can be grouped by, apart from operation and time. Empty text stands for none.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    pub(crate) owner: String,
    pub(crate) experiment: String,
    pub(crate) backend: String,
}

impl From<&Sandbox> for Series {
    fn from(sandbox: &Sandbox) -> Self {
        Self {
            owner: sandbox.owner.clone().unwrap_or_default(),
            experiment: sandbox.tags.experiment.clone().unwrap_or_default(),
            backend: sandbox.placement.backend.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub(crate) calls: i64,
    pub(crate) errors: i64,
}

pub(crate) fn bucket_of(duration: Duration) -> i64 {
    (duration.as_secs_f64() * 1e6).max(1.0).log(GROWTH).ceil() as i64
}

#[derive(Clone, Debug, Default)]
pub struct LatencyRow {
    pub calls: i64,
    pub errors: i64,
    calls_by_bucket: BTreeMap<i64, i64>,
}

impl LatencyRow {
    /// The duration that this fraction of the calls stayed within.
    pub fn quantile(&self, fraction: f64) -> Duration {
        let mut remaining = (self.calls as f64 * fraction).ceil() as i64;
        let reached = self.calls_by_bucket.iter().find(|(_, calls)| {
            remaining -= **calls;
            remaining <= 0
        });
        let middle = |bucket: i64| GROWTH.powf(bucket as f64 - 0.5) / 1e6;
        reached.map_or(Duration::ZERO, |(bucket, _)| Duration::from_secs_f64(middle(*bucket)))
    }
}

impl Dimension {
    pub fn applies_to_latency(&self) -> bool {
        column(self).is_some()
    }
}

fn column(dimension: &Dimension) -> Option<String> {
    Some(match dimension {
        Dimension::Backend => "backend".into(),
        Dimension::Key => "NULLIF(owner, '')".into(),
        Dimension::Experiment => "NULLIF(experiment, '')".into(),
        Dimension::Operation => "operation".into(),
        Dimension::Day => format!("hour - hour % {MILLIS_PER_DAY}"),
        Dimension::User | Dimension::Image | Dimension::Label(_) => return None,
    })
}

impl Store {
    /// Covers every hour that the report's period touches.
    pub async fn latency(&self, report: &Report) -> Result<BTreeMap<Group, LatencyRow>> {
        let columns: String =
            report.group_by.iter().filter_map(column).map(|column| format!(", {column}")).collect();
        let select = format!(
            "SELECT CAST(SUM(calls) AS BIGINT), CAST(SUM(errors) AS BIGINT), bucket {columns}
             FROM latency WHERE hour > $1 AND hour < $2 AND ($3 IS NULL OR owner = $3)
             GROUP BY bucket {columns}"
        );
        let mut rows = sqlx::query(AssertSqlSafe(select))
            .bind(report.from.as_millisecond() - MILLIS_PER_HOUR)
            .bind(report.to.as_millisecond())
            .bind(&report.owner)
            .fetch(&self.reads);

        let mut totals = BTreeMap::<Group, LatencyRow>::new();
        while let Some(row) = rows.try_next().await? {
            let group = report.group_by.iter().zip(3..).map(|(dimension, index)| match dimension {
                Dimension::Day => row.try_get(index).map(|day| Some(day_of(day))),
                _ => row.try_get(index),
            });
            let total = totals.entry(group.collect::<sqlx::Result<_>>()?).or_default();
            let calls: i64 = row.try_get(0)?;
            total.calls += calls;
            total.errors += row.try_get::<i64, _>(1)?;
            total.calls_by_bucket.insert(row.try_get(2)?, calls);
        }
        Ok(totals)
    }
}
