//! Reports of cost and latency.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sandgate_store::Report;

use crate::{Caller, Control, CostRow, Dimension, Error, Group, LatencyRow, Result, now};

/// From `from` up to, but without, `to`. An end that is left out is open.
#[derive(Clone, Copy, Debug, Default)]
pub struct Period {
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
}

impl Control {
    pub async fn cost(
        &self,
        caller: &Caller,
        group_by: &[Dimension],
        period: Period,
    ) -> Result<BTreeMap<Group, CostRow>> {
        let report = report(caller, group_by, period, |by| *by != Dimension::Operation)?;
        Ok(self.store.cost(&report, now()).await?)
    }

    pub async fn latency(
        &self,
        caller: &Caller,
        group_by: &[Dimension],
        period: Period,
    ) -> Result<BTreeMap<Group, LatencyRow>> {
        let report = report(caller, group_by, period, Dimension::applies_to_latency)?;
        // So that callers find their own last calls in it.
        self.recorder.flush(&self.store).await?;
        Ok(self.store.latency(&report).await?)
    }
}

fn report(
    caller: &Caller,
    group_by: &[Dimension],
    period: Period,
    applies: fn(&Dimension) -> bool,
) -> Result<Report> {
    for (position, dimension) in group_by.iter().enumerate() {
        sandgate_model::check_text("group_by", &dimension.to_string())?;
        if !applies(dimension) {
            return Err(Error::invalid("group_by", format!("this report has no `{dimension}`")));
        }
        if group_by[..position].contains(dimension) {
            return Err(Error::invalid("group_by", format!("`{dimension}` is there twice")));
        }
    }
    let (from, to) = (period.from.unwrap_or_default(), period.to.unwrap_or(Timestamp::MAX));
    if from > to {
        return Err(Error::invalid("from", "is after `to`"));
    }
    Ok(Report { owner: caller.scope().map(String::from), group_by: group_by.to_vec(), from, to })
}
