//! Reports of cost and latency.

use std::collections::BTreeMap;

use axum::{extract::State, response::Response};
use jiff::Timestamp;
use sandgate_control::{Dimension, Group, Period};
use sandgate_model::Money;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::table::{Columns, Format, Rows};
use crate::{
    App,
    auth::Authorized,
    error::{ApiError, Problem, Result},
    extract::{Json, Query},
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Report {
    /// The dimensions to group by, separated by commas. Each becomes a field of the rows. Without
    /// any, there is one row.
    #[param(example = "backend")]
    group_by: Option<String>,
    /// Reports only this experiment, and adds `experiment` to the rows.
    experiment: Option<String>,
    /// A time such as `2027-01-31T09:00:00Z`, or a day, which begins at midnight UTC.
    from: Option<String>,
    /// The end of the period, exclusive.
    to: Option<String>,
    #[param(inline)]
    format: Option<Format>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct PeriodQuery {
    /// A time or a day, as in the cost report.
    from: Option<String>,
    to: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Cost {
    #[serde(flatten)]
    group: BTreeMap<String, Option<String>>,
    sandboxes: u64,
    vcpu_seconds: f64,
    gib_seconds: f64,
    cost_usd: Money,
    /// The share of the cost, from 0 to 1, for time with no call and no command in flight.
    idle_share: f64,
}

impl Columns for Cost {
    const NAMES: &[&str] = &["sandboxes", "vcpu_seconds", "gib_seconds", "cost_usd", "idle_share"];
}

impl Columns for Latency {
    const NAMES: &[&str] = &["count", "errors", "p50_ms", "p95_ms", "p99_ms"];
}

#[derive(Serialize, ToSchema)]
pub(super) struct Failures {
    /// Sandboxes that failed, by end reason.
    sandboxes: BTreeMap<String, i64>,
    /// Calls that failed, by code.
    calls: BTreeMap<String, u64>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Latency {
    #[serde(flatten)]
    group: BTreeMap<String, Option<String>>,
    count: u64,
    /// Calls that failed or timed out. A non-zero exit code does not count.
    errors: u64,
    p50_ms: f64,
    p95_ms: f64,
    p99_ms: f64,
}

/// Report cost
///
/// Cost is allocated resources multiplied by running time, up to now. Group it by `backend`, `key`,
/// `user`, `experiment`, `image`, `label:NAME`, `day` or `hour`.
#[utoipa::path(
    get, path = "/v1/usage/cost", tag = "Usage", params(Report),
    responses((status = OK, description = "A row for each group", content((Rows<Cost> = "application/json"), (String = "text/csv"))), Problem),
)]
pub(super) async fn cost(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Query(report): Query<Report>,
) -> Result<Response> {
    let group_by = report.dimensions()?;
    let totals =
        app.control.usage.cost(&caller, &group_by, period(&report.from, &report.to)?).await?;
    let rows = report.filter_by_experiment(&group_by, totals).map(|(group, total)| Cost {
        group: named(&group_by, group),
        sandboxes: total.sandboxes,
        vcpu_seconds: total.vcpu_seconds,
        gib_seconds: total.gib_seconds,
        cost_usd: total.cost,
        idle_share: total.idle_cost.nanos() as f64 / total.cost.nanos().max(1) as f64,
    });
    Ok(report.format.unwrap_or_default().render(&group_by, rows.collect()))
}

/// Report latency
///
/// Percentiles of call durations, grouped by `operation` or any dimension of the cost report. The
/// period is widened to whole hours, or to whole days when grouping by image or label.
#[utoipa::path(
    get, path = "/v1/usage/latency", tag = "Usage", params(Report),
    responses((status = OK, description = "A row for each group", content((Rows<Latency> = "application/json"), (String = "text/csv"))), Problem),
)]
pub(super) async fn latency(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Query(report): Query<Report>,
) -> Result<Response> {
    let group_by = report.dimensions()?;
    let totals =
        app.control.usage.latency(&caller, &group_by, period(&report.from, &report.to)?).await?;
    let rows = report.filter_by_experiment(&group_by, totals).map(|(group, total)| {
        let [p50_ms, p95_ms, p99_ms] =
            [0.5, 0.95, 0.99].map(|fraction| total.quantile(fraction).as_micros() as f64 / 1000.0);
        let (count, errors) = (total.calls(), total.errors.values().sum());
        Latency { group: named(&group_by, group), count, errors, p50_ms, p95_ms, p99_ms }
    });
    Ok(report.format.unwrap_or_default().render(&group_by, rows.collect()))
}

/// Report failures
///
/// Counts the sandboxes and calls that failed in a period, by cause. A non-zero exit code does not count.
#[utoipa::path(
    get, path = "/v1/usage/failures", tag = "Usage", params(PeriodQuery),
    responses((status = OK, description = "The counts", body = Failures), Problem),
)]
pub(super) async fn failures(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Query(PeriodQuery { from, to }): Query<PeriodQuery>,
) -> Result<Json<Failures>> {
    let failures = app.control.usage.failures(&caller, period(&from, &to)?).await?;
    Ok(Json(Failures { sandboxes: failures.sandboxes, calls: failures.calls }))
}

impl Report {
    fn dimensions(&self) -> Result<Vec<Dimension>> {
        let names = self.group_by.iter().flat_map(|names| names.split_terminator(','));
        let parsed =
            names.map(|name| name.parse().map_err(|cause| ApiError::invalid("group_by", cause)));
        let mut dimensions = parsed.collect::<Result<Vec<_>>>()?;
        if self.experiment.is_some() && !dimensions.contains(&Dimension::Experiment) {
            dimensions.push(Dimension::Experiment);
        }
        Ok(dimensions)
    }

    fn filter_by_experiment<T>(
        &self,
        group_by: &[Dimension],
        totals: BTreeMap<Group, T>,
    ) -> impl Iterator<Item = (Group, T)> {
        let column = group_by
            .iter()
            .position(|by| *by == Dimension::Experiment)
            .filter(|_| self.experiment.is_some());
        totals
            .into_iter()
            .filter(move |(group, _)| column.is_none_or(|column| group[column] == self.experiment))
    }
}

fn period(from: &Option<String>, to: &Option<String>) -> Result<Period> {
    let moment =
        |field, text: &Option<String>| text.as_deref().map(|text| moment(field, text)).transpose();
    Ok(Period { from: moment("from", from)?, to: moment("to", to)? })
}

fn moment(field: &str, text: &str) -> Result<Timestamp> {
    // The `+` of an offset arrives as a space unless it was escaped.
    let offset_restored = text.rsplit_once(' ').map(|(time, offset)| format!("{time}+{offset}"));
    let readings = [Some(text.to_owned()), offset_restored, Some(format!("{text}T00:00Z"))];
    readings.iter().flatten().find_map(|reading| reading.parse().ok()).ok_or_else(|| {
        ApiError::invalid(
            field,
            "expected a day such as `2027-01-31`, or a time such as `2027-01-31T09:00:00Z`",
        )
    })
}

fn named(dimensions: &[Dimension], group: Group) -> BTreeMap<String, Option<String>> {
    dimensions.iter().map(ToString::to_string).zip(group).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_moment_is_read_as_people_type_it() {
        let midnight = "2027-01-31T00:00:00Z".parse::<jiff::Timestamp>().unwrap();
        for text in [
            "2027-01-31",
            "2027-01-31 00:00:00Z",
            "2027-01-31T08:00 08:00",
            "2027-01-31 08:00:00 08:00",
        ] {
            assert_eq!(super::moment("from", text).unwrap(), midnight, "{text}");
        }
        assert!(super::moment("from", "2027-01-31 09:00").is_err());
    }
}
