//! Reports: cost, latency, failures, and one sandbox's receipt.

use std::{collections::BTreeMap, sync::Arc};

use derive_new::new;
use jiff::Timestamp;
use sandgate_model::{Sandbox, SandboxId};
use sandgate_store::{
    CostRow, Dimension, Group, Histogram, Interval, PastOperation, Report, Store,
};

use crate::{
    Error, Result,
    auth::Caller,
    lifecycle::{Connections, Records},
    metering::Recorder,
    now,
    settings::Settings,
};

const MAX_DIMENSIONS: usize = 8;
const OPERATIONS_ON_A_RECEIPT: u32 = 200;

/// From `from` up to, but without, `to`. An end that is left out is open.
#[derive(Clone, Copy, Debug, Default)]
pub struct Period {
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
}

/// How often each cause occurred.
pub struct Failures {
    pub sandboxes: BTreeMap<String, i64>,
    pub calls: BTreeMap<String, u64>,
}

pub struct Receipt {
    pub sandbox: Sandbox,
    pub intervals: Vec<Interval>,
    pub latest_operations: Vec<PastOperation>,
}

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Usage {
    store: Store,
    records: Arc<Records>,
    connections: Arc<Connections>,
    recorder: Arc<Recorder>,
    settings: Arc<Settings>,
}

impl Usage {
    pub async fn cost(
        &self,
        caller: &Caller,
        group_by: &[Dimension],
        period: Period,
    ) -> Result<BTreeMap<Group, CostRow>> {
        if group_by.contains(&Dimension::Operation) {
            return Err(Error::invalid("group_by", "time costs money, operations do not"));
        }
        Ok(self.store.cost(&report(caller, group_by, period)?, now()).await?)
    }

    pub async fn latency(
        &self,
        caller: &Caller,
        group_by: &[Dimension],
        period: Period,
    ) -> Result<BTreeMap<Group, Histogram>> {
        if group_by.contains(&Dimension::Hour) && group_by.iter().any(Dimension::is_detail) {
            return Err(Error::invalid(
                "group_by",
                "latency by image or label is kept by day, not by hour",
            ));
        }
        let report = report(caller, group_by, period)?;
        // So that callers find their own last calls in it.
        self.recorder.flush().await?;
        Ok(self.store.latency(&report).await?)
    }

    pub async fn failures(&self, caller: &Caller, period: Period) -> Result<Failures> {
        let all_calls = self.latency(caller, &[], period).await?.into_values().next();
        let sandboxes = self.store.failed_sandboxes(&report(caller, &[], period)?).await?;
        Ok(Failures { sandboxes, calls: all_calls.unwrap_or_default().errors })
    }

    pub async fn receipt(&self, caller: &Caller, id: &SandboxId) -> Result<Receipt> {
        let sandbox = self.records.get(caller, id).await?;
        self.connections.collect_busy_time(&sandbox).await;
        self.recorder.flush().await?;
        let intervals = self.store.intervals(id).await?;
        let latest_operations = self.store.operations(id, OPERATIONS_ON_A_RECEIPT).await?;
        Ok(Receipt { sandbox, intervals, latest_operations })
    }

    /// Removes the rows of old calls, and packs the histograms of finished days.
    pub(crate) async fn compact(self: Arc<Self>) -> Result<()> {
        self.store.expire_operations(now() - self.settings.operation_retention_s.0).await?;
        Ok(self.store.pack_latency(now()).await?)
    }
}

fn report(caller: &Caller, group_by: &[Dimension], period: Period) -> Result<Report> {
    if group_by.len() > MAX_DIMENSIONS {
        return Err(Error::invalid("group_by", format_args!("at most {MAX_DIMENSIONS} names")));
    }
    for dimension in group_by {
        sandgate_model::check_text("group_by", &dimension.to_string())?;
    }
    let (from, to) = (period.from.unwrap_or_default(), period.to.unwrap_or(Timestamp::MAX));
    if from > to {
        return Err(Error::invalid("from", "is after `to`"));
    }
    Ok(Report { owner: caller.scope().map(String::from), group_by: group_by.to_vec(), from, to })
}
