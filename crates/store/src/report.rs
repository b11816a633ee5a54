//! What the cost and latency reports have in common.

use std::{fmt, str::FromStr};

use jiff::Timestamp;
use sqlx::{Any, Transaction};

use crate::{Engine, Result, Store};

pub(crate) const MILLIS_PER_HOUR: i64 = 3_600_000;
pub(crate) const MILLIS_PER_DAY: i64 = 24 * MILLIS_PER_HOUR;

#[derive(Clone, Debug)]
pub struct Report {
    /// `None` covers every key.
    pub owner: Option<String>,
    pub group_by: Vec<Dimension>,
    pub from: Timestamp,
    pub to: Timestamp,
}

/// A row's value for each of the report's dimensions.
pub type Group = Vec<Option<String>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    Backend,
    Key,
    User,
    Experiment,
    Image,
    Label(String),
    Operation,
    /// In UTC.
    Day,
    Hour,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "`{0}` is not one of backend, key, user, experiment, image, label:NAME, operation, day and hour"
)]
pub struct InvalidDimension(String);

const DIMENSION_NAMES: [(&str, Dimension); 8] = [
    ("backend", Dimension::Backend),
    ("key", Dimension::Key),
    ("user", Dimension::User),
    ("experiment", Dimension::Experiment),
    ("image", Dimension::Image),
    ("operation", Dimension::Operation),
    ("day", Dimension::Day),
    ("hour", Dimension::Hour),
];

impl FromStr for Dimension {
    type Err = InvalidDimension;

    fn from_str(text: &str) -> std::result::Result<Self, InvalidDimension> {
        let text = text.trim();
        let label = text.strip_prefix("label:").map(|name| Self::Label(name.to_owned()));
        let named =
            || DIMENSION_NAMES.into_iter().find(|(name, _)| *name == text).map(|(_, known)| known);
        label.or_else(named).ok_or_else(|| InvalidDimension(text.to_owned()))
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label(name) => write!(f, "label:{name}"),
            _ => f.write_str(
                DIMENSION_NAMES.iter().find(|(_, known)| known == self).ok_or(fmt::Error)?.0,
            ),
        }
    }
}

impl Dimension {
    /// In milliseconds, if it is a unit of time.
    pub(crate) fn period(&self) -> Option<i64> {
        match self {
            Self::Day => Some(MILLIS_PER_DAY),
            Self::Hour => Some(MILLIS_PER_HOUR),
            _ => None,
        }
    }

    /// The name of the day or hour that holds this moment.
    pub(crate) fn name_period(&self, millis: i64) -> String {
        let format = if *self == Self::Hour { "%FT%H:00:00Z" } else { "%F" };
        crate::time(millis).strftime(format).to_string()
    }
}

impl Store {
    /// Begins a transaction in which all queries see the same snapshot of the data.
    pub(crate) async fn begin_report(&self) -> Result<Transaction<'static, Any>> {
        let mut transaction = self.reads.begin().await?;
        if self.engine == Engine::Postgres {
            // With its defaults, Postgres would group on disk and spend longer on JIT compilation
            // than on the query.
            let settings = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;
                            SET LOCAL work_mem = '64MB'; SET LOCAL jit = off";
            sqlx::raw_sql(settings).execute(&mut *transaction).await?;
        }
        Ok(transaction)
    }
}
