//! The latency report.

use std::collections::BTreeMap;

use futures::TryStreamExt;

use crate::{
    Dimension, Group, Histogram, Report, Result, Series, Store,
    pack::Pack,
    report::{MILLIS_PER_DAY, MILLIS_PER_HOUR},
    rollups::{DAILY, DETAILED, HOURLY, LatencyRow},
    totals::Totals,
};

#[derive(sqlx::FromRow)]
struct PackRow {
    day_start: i64,
    texts: String,
    numbers: Vec<u8>,
}

impl Store {
    /// The report's period is widened to whole hours, or to whole days when grouping by image or label.
    pub async fn latency(&self, report: &Report) -> Result<BTreeMap<Group, Histogram>> {
        self.run_slow_query(self.add_up_latency(report)).await
    }

    async fn add_up_latency(&self, report: &Report) -> Result<BTreeMap<Group, Histogram>> {
        let mut totals = Totals::new(&report.group_by);
        let mut transaction = self.begin_report().await?;
        for (level, from, to) in levels(report) {
            let mut rows = sqlx::query_as::<_, LatencyRow>(
                "SELECT period_start, series, operation, histogram FROM latency
                 WHERE level = $1 AND period_start >= $2 AND period_start < $3 AND ($4 IS NULL OR owner = $4)",
            )
            .bind(level)
            .bind(from)
            .bind(to)
            .bind(&report.owner)
            .fetch(&mut *transaction);
            while let Some(LatencyRow { period_start, series, operation, histogram }) =
                rows.try_next().await?
            {
                let series: Series = serde_json::from_str(&series)?;
                let slot = totals.slot(period_start, |_, dimension| match dimension {
                    Dimension::Operation => Some(&operation),
                    _ => series.value(dimension),
                });
                totals.at(slot).merge(&serde_json::from_str(&histogram)?);
            }
            drop(rows);

            if level == DETAILED {
                let select = "SELECT day_start, texts, numbers FROM latency_packs
                              WHERE day_start >= $1 AND day_start < $2";
                let select = sqlx::query_as::<_, PackRow>(select);
                let mut packs = select.bind(from).bind(to).fetch(&mut *transaction);
                while let Some(PackRow { day_start, texts, numbers }) = packs.try_next().await? {
                    let pack = Pack { texts: serde_json::from_str(&texts)?, numbers };
                    pack.add_to(&mut totals, report, day_start)?;
                }
            }
        }
        Ok(totals.into_rows())
    }
}

impl Dimension {
    /// Whether latency by this dimension is stored only per day, and not per hour.
    pub fn is_detail(&self) -> bool {
        matches!(self, Self::Image | Self::Label(_))
    }
}

/// Chooses the rollup level for each part of the period: days where possible, and hours at the edges.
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
