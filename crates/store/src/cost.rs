//! The cost report.

use std::{collections::BTreeMap, time::Duration};

use futures::TryStreamExt;
use jiff::Timestamp;
use sandgate_model::{ByteSize, Money, Rate};
use sqlx::{AssertSqlSafe, Row};

use crate::{
    Dimension, Group, Report, Result, Store,
    listing::Parameters,
    report::{MILLIS_PER_DAY, day_of},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CostRow {
    pub sandboxes: u64,
    pub vcpu_seconds: f64,
    pub gib_seconds: f64,
    pub cost: Money,
}

struct Interval {
    started_at: i64,
    ended_at: i64,
    millicpus: i64,
    memory: ByteSize,
    rate: Rate,
}

impl Store {
    /// Intervals that are still open count up to `now`.
    pub async fn cost(&self, report: &Report, now: Timestamp) -> Result<BTreeMap<Group, CostRow>> {
        let (from, to) = (report.from.as_millisecond(), report.to.as_millisecond());
        let mut parameters = Parameters::default();
        let mut columns = String::new();
        for dimension in &report.group_by {
            columns += &format!(", {}", column(dimension, &mut parameters)?);
        }
        let (after, before) = (parameters.add(from)?, parameters.add(to)?);
        let (now, owner) = (parameters.add(now.as_millisecond())?, parameters.add(&report.owner)?);
        let select = format!(
            "SELECT id, started_at, COALESCE(ended_at, {now}), millicpus, memory_bytes, nanos_per_hour {columns}
             FROM cost_intervals JOIN sandboxes ON id = sandbox_id
             WHERE started_at < {before} AND COALESCE(ended_at, {now}) >= {after}
               AND ({owner} IS NULL OR owner = {owner})
             ORDER BY id"
        );

        let day_position = report.group_by.iter().position(|known| *known == Dimension::Day);
        // With the last sandbox counted: rows come in order of sandbox, so each is counted once.
        let mut totals = BTreeMap::<Group, (CostRow, String)>::new();
        let mut rows = sqlx::query_with(AssertSqlSafe(select), parameters.0).fetch(&self.reads);
        while let Some(row) = rows.try_next().await? {
            let sandbox: String = row.try_get(0)?;
            let interval = Interval {
                started_at: row.try_get(1)?,
                ended_at: row.try_get(2)?,
                millicpus: row.try_get(3)?,
                memory: ByteSize(row.try_get::<i64, _>(4)?.unsigned_abs()),
                rate: Rate { per_hour: Money::from_nanos(row.try_get(5)?) },
            };
            let mut group: Group =
                (6..row.len()).map(|index| row.try_get(index)).collect::<sqlx::Result<_>>()?;
            for (start, end) in interval.pieces(from, to, day_position.is_some()) {
                if let Some(position) = day_position {
                    group[position] = Some(day_of(start));
                }
                let (total, last_sandbox) = totals.entry(group.clone()).or_default();
                interval.add_piece(start, end, total);
                if *last_sandbox != sandbox {
                    total.sandboxes += 1;
                    last_sandbox.clone_from(&sandbox);
                }
            }
        }
        Ok(totals.into_iter().map(|(group, (total, _))| (group, total)).collect())
    }
}

fn column(dimension: &Dimension, parameters: &mut Parameters) -> Result<String> {
    Ok(match dimension {
        Dimension::Backend => "backend".into(),
        Dimension::Key => "owner".into(),
        Dimension::User => "user_name".into(),
        Dimension::Experiment => "experiment".into(),
        Dimension::Image => "image".into(),
        Dimension::Label(name) => format!(
            "(SELECT value FROM labels WHERE labels.sandbox_id = id AND name = {})",
            parameters.add(name)?
        ),
        Dimension::Operation | Dimension::Day => "CAST(NULL AS TEXT)".into(),
    })
}

impl Interval {
    /// The part between `from` and `to`, cut at each midnight if asked.
    fn pieces(&self, from: i64, to: i64, by_day: bool) -> impl Iterator<Item = (i64, i64)> {
        let start = self.started_at.max(from);
        let end = self.ended_at.min(to).max(start);
        let cut = move |start: i64| match by_day {
            true => end.min((start / MILLIS_PER_DAY + 1) * MILLIS_PER_DAY),
            false => end,
        };
        std::iter::successors(Some((start, cut(start))), move |&(_, reached)| {
            (reached < end).then(|| (reached, cut(reached)))
        })
    }

    fn add_piece(&self, start: i64, end: i64, total: &mut CostRow) {
        // A difference of running totals, so that pieces add up to the whole despite rounding.
        let cost_until =
            |at: i64| self.rate.cost(Duration::from_millis((at - self.started_at).unsigned_abs()));
        total.cost = total.cost + cost_until(end) - cost_until(start);
        let seconds = (end - start) as f64 / 1000.0;
        total.vcpu_seconds += seconds * self.millicpus as f64 / 1000.0;
        total.gib_seconds += seconds * self.memory.as_gib();
    }
}
