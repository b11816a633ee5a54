//! Reports: cost, latency, failures, and one sandbox's receipt.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use sandgate_link::calls::CollectBusyTime;
use sandgate_model::{Sandbox, SandboxId};
use sandgate_store::Report;

use crate::{
    Caller, Control, CostRow, Dimension, Error, Group, Histogram, Interval, PastOperation, Result,
    now,
};

const MAX_DIMENSIONS: usize = 8;
const OPERATIONS_ON_A_RECEIPT: u32 = 200;
/// A stop must not wait long for an agent that hangs.
const BUSY_TIME_PATIENCE: Duration = Duration::from_millis(500);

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

impl Control {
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
        self.recorder.flush(&self.store).await?;
        Ok(self.store.latency(&report).await?)
    }

    pub async fn failures(&self, caller: &Caller, period: Period) -> Result<Failures> {
        let all_calls = self.latency(caller, &[], period).await?.into_values().next();
        let sandboxes = self.store.failed_sandboxes(&report(caller, &[], period)?).await?;
        Ok(Failures { sandboxes, calls: all_calls.unwrap_or_default().errors })
    }

    pub async fn receipt(&self, caller: &Caller, id: &SandboxId) -> Result<Receipt> {
        let sandbox = self.get(caller, id).await?;
        self.collect_busy_time(id).await;
        self.recorder.flush(&self.store).await?;
        let intervals = self.store.intervals(id).await?;
        let latest_operations = self.store.operations(id, OPERATIONS_ON_A_RECEIPT).await?;
        Ok(Receipt { sandbox, intervals, latest_operations })
    }

    /// Moves the agent's count of busy time into the ledger. If that fails, the time counts as idle.
    pub(crate) async fn collect_busy_time(&self, id: &SandboxId) {
        let collect = async {
            let link = self.link_once(id).await?;
            // The agent is not trusted, and no sandbox lives this long.
            let busy = link
                .call(&CollectBusyTime {})
                .await
                .ok()?
                .min(Duration::from_secs(u32::MAX.into()));
            Some(busy).filter(|busy| busy.as_millis() > 0)
        };
        if let Ok(Some(busy)) = tokio::time::timeout(BUSY_TIME_PATIENCE, collect).await
            && let Err(error) = self.store.add_busy_time(id, busy).await
        {
            tracing::debug!(sandbox = %id, ?error, "its busy time was not recorded");
        }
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
