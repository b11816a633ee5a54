//! The latency report.

use std::collections::BTreeMap;

use futures::TryStreamExt;

use crate::{
    Dimension, Group, Histogram, Report, Result, Series, Store,
    report::{MILLIS_PER_DAY, MILLIS_PER_HOUR},
    rollups::{DAILY, DETAILED, HOURLY},
};

impl Store {
    /// Covers every hour that the report's period touches, or every day if it is by image or label.
    pub async fn latency(&self, report: &Report) -> Result<BTreeMap<Group, Histogram>> {
        let mut totals = BTreeMap::<Group, Histogram>::new();
        for (level, from, to) in levels(report) {
            let mut rows = sqlx::query_as::<_, (i64, String, String, String)>(
                "SELECT period_start, series, operation, histogram FROM latency
                 WHERE level = $1 AND period_start >= $2 AND period_start < $3 AND ($4 IS NULL OR owner = $4)",
            )
            .bind(level)
            .bind(from)
            .bind(to)
            .bind(&report.owner)
            .fetch(&self.reads);
            while let Some((start, series, operation, histogram)) = rows.try_next().await? {
                let series: Series = serde_json::from_str(&series)?;
                let group = report.group_by.iter().map(|dimension| match dimension {
                    Dimension::Backend => Some(series.backend.clone()),
                    Dimension::Key => series.owner.clone(),
                    Dimension::User => series.user.clone(),
                    Dimension::Experiment => series.experiment.clone(),
                    Dimension::Image => series.image.clone(),
                    Dimension::Label(name) => series.labels.get(name).cloned(),
                    Dimension::Operation => Some(operation.clone()),
                    Dimension::Day | Dimension::Hour => Some(dimension.name_period(start)),
                });
                totals
                    .entry(group.collect())
                    .or_default()
                    .merge(&serde_json::from_str(&histogram)?);
            }
        }
        Ok(totals)
    }
}

impl Dimension {
    /// Latency is kept by day alone for these.
    pub fn is_detail(&self) -> bool {
        matches!(self, Self::Image | Self::Label(_))
    }
}

/// Which level to read for which periods: whole days where it can, and hours at the edges.
fn levels(report: &Report) -> Vec<(&'static str, i64, i64)> {
    let floor = |millis: i64, period: i64| millis - millis.rem_euclid(period);
    let (from, to) =
        (floor(report.from.as_millisecond(), MILLIS_PER_HOUR), report.to.as_millisecond());
    let (first_day, last_day) =
        (floor(from + MILLIS_PER_DAY - 1, MILLIS_PER_DAY), floor(to, MILLIS_PER_DAY));
    if report.group_by.iter().any(Dimension::is_detail) {
        vec![(DETAILED, floor(from, MILLIS_PER_DAY), to)]
    } else if report.group_by.contains(&Dimension::Hour) || first_day >= last_day {
        vec![(HOURLY, from, to)]
    } else {
        vec![(HOURLY, from, first_day), (DAILY, first_day, last_day), (HOURLY, last_day, to)]
    }
}
