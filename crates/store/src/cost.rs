//! The cost report. The database computes the sums, since a month may hold a million intervals.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sandgate_model::{ByteSize, Money};
use sqlx::{AssertSqlSafe, Row, any::AnyRow};

use crate::{
    Dimension, Group, QueryTimeout, Report, Result, Store, listing::Parameters,
    report::MILLIS_PER_HOUR,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CostRow {
    pub sandboxes: u64,
    pub vcpu_seconds: f64,
    pub gib_seconds: f64,
    pub cost: Money,
    /// The part of `cost` for time with no call and no command in flight.
    pub idle_cost: Money,
}

/// SQL for what a row of `cost_intervals` cost between two moments inside it, in nano-dollars.
///
/// It is a difference of running totals, so that parts add up to the whole despite rounding. The
/// rate is split so that no product overflows.
pub(crate) fn cost_between(start: &str, end: &str) -> String {
    let until = |moment: &str| {
        let elapsed = format!("({moment} - started_at)");
        format!(
            "(nanos_per_hour / {MILLIS_PER_HOUR} * {elapsed} + nanos_per_hour % {MILLIS_PER_HOUR} * {elapsed} / {MILLIS_PER_HOUR})"
        )
    };
    format!("({} - {})", until(end), until(start))
}

impl Store {
    /// Intervals that are still open count up to `now`.
    pub async fn cost(&self, report: &Report, now: Timestamp) -> Result<BTreeMap<Group, CostRow>> {
        let mut parameters = Parameters::default();
        let tables = self.tables(report, now, &mut parameters)?;
        let groups: String =
            (0..report.group_by.len()).map(|index| format!("g{index}, ")).collect();
        let cost = cost_between("piece_start", "piece_end");
        let time = "CAST(piece_end - piece_start AS DOUBLE PRECISION)";
        let group_by = groups
            .strip_suffix(", ")
            .map(|groups| format!("GROUP BY {groups}"))
            .unwrap_or_default();
        let sums = |cost: &str| {
            format!(
                "COUNT(*) FILTER (WHERE is_first) AS sandboxes,
                 CAST(SUM({cost}) AS BIGINT) AS cost, SUM({cost} * idle_share) AS idle_cost,
                 SUM({time} * millicpus) AS cpu, SUM({time} * memory_bytes) AS memory"
            )
        };
        let select = format!(
            "{tables}
             SELECT {groups} CAST(SUM(sandboxes) AS BIGINT) AS sandboxes, CAST(SUM(cost) AS BIGINT) AS cost,
                    SUM(idle_cost) AS idle_cost, SUM(cpu) AS cpu, SUM(memory) AS memory
             FROM (SELECT {groups} {} FROM uncut {group_by}
                   UNION ALL
                   SELECT {groups} {} FROM pieces {group_by}) AS parts
             {group_by}",
            sums("cost_nanos"),
            sums(&cost),
        );

        let query = sqlx::query_with(AssertSqlSafe(select), parameters.0);
        let run = async { Ok(query.fetch_all(&mut *self.begin_report().await?).await?) };
        let rows = self.run_slow_query(run).await?;
        rows.iter().map(|row| parse(&report.group_by, row)).collect()
    }

    /// Returns SQL for two tables, with the groups in the columns `g0`, `g1` and so on. `uncut` has
    /// the closed intervals that need no splitting. `pieces` has the others, clipped to the
    /// report's period and split at each day or hour that it groups by. `is_first` marks one row
    /// per sandbox and group, for counting sandboxes.
    fn tables(
        &self,
        report: &Report,
        now: Timestamp,
        parameters: &mut Parameters,
    ) -> Result<String> {
        let from = parameters.add(report.from.as_millisecond())?;
        let to = parameters.add(report.to.as_millisecond())?;
        let owner = parameters.add(&report.owner)?;
        let ended = format!(
            "COALESCE(ended_at, {})",
            self.greatest(&parameters.add(now.as_millisecond())?, "started_at")
        );

        let mut kept =
            "started_at, nanos_per_hour, millicpus, memory_bytes, cost_nanos, ran_before, idle_share, until"
                .to_owned();
        let (mut sources, mut joins, mut periods) = (String::new(), String::new(), String::new());
        for (index, dimension) in report.group_by.iter().enumerate() {
            let source = match dimension {
                Dimension::Backend => "backend".to_owned(),
                Dimension::Key => "owner".to_owned(),
                Dimension::User => "user_name".to_owned(),
                Dimension::Experiment => "experiment".to_owned(),
                Dimension::Image => "image".to_owned(),
                Dimension::Operation => "CAST(NULL AS TEXT)".to_owned(),
                Dimension::Label(name) => {
                    let (label, name) = (format!("label{index}"), parameters.add(name)?);
                    joins += &format!(
                        " LEFT JOIN labels {label} ON {label}.sandbox_id = i.sandbox_id AND {label}.name = {name}"
                    );
                    format!("{label}.value")
                }
                Dimension::Day | Dimension::Hour => {
                    let period = dimension.period().unwrap_or(1);
                    periods += &format!(", piece_start / {period} * {period} AS g{index}");
                    continue;
                }
            };
            sources += &format!(", {source} AS g{index}");
            kept += &format!(", g{index}");
        }

        let idle_share = self.greatest(
            &format!(
                "1 - CAST(busy_ms AS DOUBLE PRECISION) / {}",
                self.greatest(&format!("{ended} - started_at"), "1")
            ),
            "0",
        );
        let period = report.group_by.iter().filter_map(Dimension::period).min();
        let mut is_whole =
            format!("ended_at IS NOT NULL AND started_at >= {from} AND ended_at <= {to}");
        is_whole.extend(
            period.map(|period| format!(" AND started_at / {period} = ended_at / {period}")),
        );
        // Of all that a report groups by, only the backend and the time can change in a sandbox's life.
        let by_backend = report.group_by.contains(&Dimension::Backend);
        let ran_before = if by_backend { "ran_here_before" } else { "ran_before" };
        let mut is_first = format!("ran_before IS NULL OR ran_before < {from}");
        is_first.extend(period.map(|it| format!(" OR ran_before < piece_start / {it} * {it}")));
        let select = |condition: &str| {
            format!(
                "SELECT started_at, nanos_per_hour, millicpus, memory_bytes, cost_nanos, {ran_before} AS ran_before,
                        {idle_share} AS idle_share, {} AS until {sources}, {} AS piece_start
                 FROM cost_intervals i {joins}
                 WHERE {condition} AND started_at < {to} AND ({owner} IS NULL OR owner = {owner})",
                self.least(&ended, &to),
                self.greatest("started_at", &from),
            )
        };
        let whole = select(&is_whole);
        let mut starts =
            select(&format!("NOT ({is_whole}) AND (started_at >= {from} OR {ended} > {from})"));
        let mut piece_end = "until".to_owned();
        if let Some(period) = period {
            let next = format!("(piece_start / {period} + 1) * {period}");
            starts += &format!(" UNION ALL SELECT {kept}, {next} FROM starts WHERE {next} < until");
            piece_end = self.least(&next, "until");
        }
        Ok(format!(
            "WITH RECURSIVE starts AS ({starts}),
             pieces AS (SELECT *, {piece_end} AS piece_end, {is_first} AS is_first {periods} FROM starts),
             uncut AS (SELECT *, until AS piece_end, {is_first} AS is_first {periods} FROM ({whole}) AS whole)"
        ))
    }

    /// How many sandboxes that were created in the report's period failed, by end reason.
    pub async fn failed_sandboxes(&self, report: &Report) -> Result<BTreeMap<String, i64>> {
        let rows = sqlx::query_as(
            "SELECT end_reason, COUNT(*) FROM sandboxes
             WHERE state = 'failed' AND created_at >= $1 AND created_at < $2 AND ($3 IS NULL OR owner = $3)
             GROUP BY end_reason",
        )
        .bind(report.from.as_millisecond())
        .bind(report.to.as_millisecond())
        .bind(&report.owner);
        Ok(BTreeMap::from_iter(rows.fetch_all(&self.reads).with_timeout().await?))
    }
}

fn parse(group_by: &[Dimension], row: &AnyRow) -> Result<(Group, CostRow)> {
    let group = group_by.iter().enumerate().map(|(index, dimension)| match dimension.period() {
        Some(_) => row.try_get(index).map(|start| Some(dimension.name_period(start))),
        None => row.try_get(index),
    });
    // In SQL the sum of no rows is null.
    let sum = |column| row.try_get::<Option<f64>, _>(column).map(Option::unwrap_or_default);
    let total = CostRow {
        sandboxes: row.try_get::<i64, _>("sandboxes")?.unsigned_abs(),
        cost: Money::from_nanos(row.try_get::<Option<i64>, _>("cost")?.unwrap_or_default()),
        idle_cost: Money::from_nanos(sum("idle_cost")?.round() as i64),
        vcpu_seconds: sum("cpu")? / 1e6,
        gib_seconds: sum("memory")? / 1e3 / ByteSize::gib(1).0 as f64,
    };
    Ok((group.collect::<sqlx::Result<_>>()?, total))
}
