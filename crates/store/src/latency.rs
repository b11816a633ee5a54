//! The latency report.

use std::collections::{BTreeMap, HashMap};

use futures::TryStreamExt;

use crate::{
    Dimension, Group, Histogram, Report, Result, Series, Store,
    pack::Pack,
    report::{MILLIS_PER_DAY, MILLIS_PER_HOUR},
    rollups::{DAILY, DETAILED, HOURLY, LatencyRow},
};

#[derive(sqlx::FromRow)]
struct PackRow {
    day_start: i64,
    texts: String,
    numbers: Vec<u8>,
}

/// A report's rows as they are added up. Each has a slot, by which it is found again without its texts.
pub(crate) struct Totals<'a> {
    group_by: &'a [Dimension],
    slots: HashMap<Group, usize>,
    histograms: Vec<Histogram>,
}

impl Totals<'_> {
    /// The row for calls in the period from `start`. `value` gives each column that is not a time.
    pub(crate) fn slot<'v>(
        &mut self,
        start: i64,
        value: impl Fn(usize, &Dimension) -> Option<&'v str>,
    ) -> usize {
        let group = self.group_by.iter().enumerate().map(|(column, by)| match by.period() {
            Some(_) => Some(by.name_period(start)),
            None => value(column, by).map(String::from),
        });
        *self.slots.entry(group.collect()).or_insert_with(|| {
            self.histograms.push(Histogram::default());
            self.histograms.len() - 1
        })
    }

    pub(crate) fn at(&mut self, slot: usize) -> &mut Histogram {
        &mut self.histograms[slot]
    }
}

impl Store {
    /// Covers every hour that the report's period touches, or every day if it is by image or label.
    pub async fn latency(&self, report: &Report) -> Result<BTreeMap<Group, Histogram>> {
        self.while_answering(self.add_up_latency(report)).await
    }

    async fn add_up_latency(&self, report: &Report) -> Result<BTreeMap<Group, Histogram>> {
        let mut totals =
            Totals { group_by: &report.group_by, slots: HashMap::new(), histograms: Vec::new() };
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
        let Totals { slots, mut histograms, .. } = totals;
        let row = |(group, slot): (_, usize)| (group, std::mem::take(&mut histograms[slot]));
        Ok(slots.into_iter().map(row).collect())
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
