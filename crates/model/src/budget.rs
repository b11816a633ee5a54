//! Limits on spending.

use std::fmt;

use jiff::{Timestamp, tz::TimeZone};
use serde::{Deserialize, Serialize};

use crate::Money;

/// Covers the sandboxes that match every one of `key`, `user` and `experiment` that is set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    pub name: String,
    pub limit: Money,
    pub period: BudgetPeriod,
    pub key: Option<String>,
    pub user: Option<String>,
    pub experiment: Option<String>,
}

/// The period over which spending is counted. Days and months are in UTC.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    utoipa::ToSchema,
    strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum BudgetPeriod {
    #[default]
    Total,
    Day,
    Month,
}

impl BudgetPeriod {
    /// The start of the period that contains `now`.
    pub fn start(self, now: Timestamp) -> Timestamp {
        let today = TimeZone::UTC.to_datetime(now).date();
        let first_day = match self {
            Self::Total => return Timestamp::UNIX_EPOCH,
            Self::Day => today,
            Self::Month => today.first_of_month(),
        };
        TimeZone::UTC.to_timestamp(first_day.into()).unwrap_or(now)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    pub budget: Budget,
    /// The amount spent in the current period.
    pub spent: Money,
    /// What the budget's sandboxes will still cost if no more calls come.
    pub reserved: Money,
}

impl Standing {
    pub fn left(&self) -> Money {
        (self.budget.limit - self.spent - self.reserved).max(Money::default())
    }

    pub fn is_spent(&self) -> bool {
        self.spent >= self.budget.limit
    }

    pub fn admits(&self, needed: Money) -> bool {
        !self.is_spent() && self.spent + self.reserved + needed <= self.budget.limit
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the budget `{}` of ${}", self.name, self.limit.dollars())?;
        match self.period {
            BudgetPeriod::Total => Ok(()),
            period => write!(f, " a {period}"),
        }
    }
}

/// Why a budget refused a sandbox.
#[derive(Debug, thiserror::Error)]
#[error(
    "{} does not cover this sandbox: ${} is spent, ${} is reserved, and it needs ${} to run until its idle timeout",
    standing.budget, standing.spent.dollars(), standing.reserved.dollars(), needed.dollars(),
)]
pub struct Overrun {
    pub standing: Standing,
    pub needed: Money,
}
