//! The database, on Postgres or SQLite. Each query is written once, in SQL that both accept.

mod budgets;
mod build_cache;
mod build_logs;
mod commits;
mod connect;
mod cost;
mod deadline;
mod deployment;
mod environments;
mod histogram;
mod intervals;
mod keys;
mod latency;
mod listing;
mod nodes;
mod occupancy;
mod operations;
mod pack;
mod pools;
mod record;
mod report;
mod rollups;
mod sandboxes;
mod series;
mod snapshots;
mod templates;
mod totals;
mod transaction;
mod transaction_limiter;

pub use build_cache::{CacheEntry, CachedStep};
pub use commits::Commit;
pub use connect::sqlite_url;
pub use cost::CostRow;
use deadline::QueryTimeout;
pub use deployment::Deployment;
pub use environments::{CatalogueEntry, Environment};
pub use histogram::Histogram;
pub use intervals::Interval;
pub use keys::Key;
pub use listing::{Cursor, Filter, InvalidCursor, Page, StateCount};
pub use nodes::LostNode;
pub use occupancy::Waiter;
pub use operations::{Batch, Operation, PastOperation};
pub use report::{Dimension, Group, InvalidDimension, Report};
pub use sandboxes::Reach;
use serde::de::DeserializeOwned;
pub use series::Series;
pub use snapshots::SnapshotUse;
use sqlx::AnyPool;
pub use templates::Replaced;
use tokio::time::error::Elapsed;
pub use transaction::Transaction;

#[derive(Clone)]
pub struct Store {
    reads: AnyPool,
    /// For SQLite this is a single connection, so that writers queue in order instead of polling its lock.
    writes: AnyPool,
    limiter: std::sync::Arc<transaction_limiter::TransactionLimiter>,
    engine: Engine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Engine {
    Postgres,
    Sqlite,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the database URL must begin with `postgres://` or `sqlite://`")]
    UnknownEngine,
    #[error("{0}")]
    Database(#[from] sqlx::Error),
    #[error("a newer sandgate has upgraded this database (to migration {0}); use that version")]
    Newer(i64),
    #[error("the database could not be migrated: {0}")]
    Migration(sqlx::migrate::MigrateError),
    #[error(transparent)]
    OverBudget(Box<sandgate_model::Overrun>),
    #[error(
        "first stop the sandboxes that were started on this copy, such as {0}; to stop those of pools, run a gateway without [[pools]]"
    )]
    CopyHasSandboxes(String),
    #[error("a stored record is damaged: {0}")]
    Record(#[from] serde_json::Error),
    #[error("stored histograms are damaged: {0}")]
    Pack(#[from] leb128::read::Error),
}

impl From<Elapsed> for StoreError {
    fn from(late: Elapsed) -> Self {
        Self::Database(sqlx::Error::Io(late.into()))
    }
}

type Result<T> = std::result::Result<T, StoreError>;

impl Store {
    pub async fn ping(&self) -> Result<()> {
        sqlx::query("SELECT 1").execute(&self.reads).with_timeout().await?;
        Ok(())
    }

    /// The rows of a JSON array, each in a column `value`. It passes a list of any length as one parameter.
    fn json_rows(&self, parameter: &str) -> String {
        match self.engine {
            Engine::Postgres => format!("jsonb_array_elements(CAST({parameter} AS jsonb))"),
            Engine::Sqlite => format!("json_each({parameter})"),
        }
    }

    /// The suffix for a `SELECT` that locks its rows and skips rows that are already locked.
    fn skip_locked(&self) -> &'static str {
        if self.engine == Engine::Postgres { "FOR UPDATE SKIP LOCKED" } else { "" }
    }

    fn greatest(&self, one: &str, other: &str) -> String {
        let function = if self.engine == Engine::Postgres { "GREATEST" } else { "MAX" };
        format!("{function}({one}, {other})")
    }

    fn least(&self, one: &str, other: &str) -> String {
        let function = if self.engine == Engine::Postgres { "LEAST" } else { "MIN" };
        format!("{function}({one}, {other})")
    }

    /// Like `json_rows`, but for an array of strings.
    fn json_strings(&self, parameter: &str) -> String {
        match self.engine {
            Engine::Postgres => format!("jsonb_array_elements_text(CAST({parameter} AS jsonb))"),
            Engine::Sqlite => format!("json_each({parameter})"),
        }
    }
}

fn parse_all<T: DeserializeOwned>(records: &[String]) -> Result<Vec<T>> {
    records.iter().map(|record| Ok(serde_json::from_str(record)?)).collect()
}

fn time(millis: i64) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(millis).unwrap_or(jiff::Timestamp::MAX)
}
