//! Cost intervals: the periods for which sandboxes are billed. All costs are computed from them.

use std::time::Duration;

use jiff::Timestamp;
use sandgate_model::{Meter, Money, Rate, Sandbox, SandboxId};
use sqlx::{AnyConnection, AssertSqlSafe};

use crate::{QueryTimeout, Result, Store, budgets, time};

#[derive(Clone, Debug)]
pub struct Interval {
    pub backend: String,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub rate: Rate,
    pub busy: Duration,
}

/// Opens an interval. Returns whether any budget covers the sandbox, which saves a query when none does.
pub(crate) async fn open(connection: &mut AnyConnection, sandbox: &Sandbox) -> Result<bool> {
    let Some(since) = sandbox.meter.since else { return Ok(false) };
    let covers = budgets::covers("$8", "$9", "$10");
    let last_covered =
        "SELECT MAX(CASE WHEN ended_at > started_at THEN ended_at - 1 ELSE started_at END)
                        FROM cost_intervals WHERE sandbox_id = $1";
    let covering: i64 = sqlx::query_scalar(AssertSqlSafe(format!(
        "INSERT INTO cost_intervals
             (sandbox_id, started_at, millicpus, memory_bytes, nanos_per_hour, backend, image, owner, user_name, experiment,
              ran_before, ran_here_before)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, ({last_covered}), ({last_covered} AND backend = $6))
         RETURNING (SELECT COUNT(*) FROM budgets WHERE {covers})",
    )))
    .bind(sandbox.id.as_str())
    .bind(since.as_millisecond())
    .bind(i64::from(sandbox.spec.resources.millicpus))
    .bind(sandbox.spec.resources.memory.0 as i64)
    .bind(sandbox.meter.rate.per_hour.nanos())
    .bind(&sandbox.placement.backend)
    .bind(&sandbox.image)
    .bind(&sandbox.owner)
    .bind(&sandbox.tags.user)
    .bind(&sandbox.tags.experiment)
    .fetch_one(connection)
    .await?;
    Ok(covering > 0)
}

/// Corrects the whole open interval, when the machine turns out to have a different size than planned.
pub(crate) async fn resize(connection: &mut AnyConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query(
        "UPDATE cost_intervals SET millicpus = $2, memory_bytes = $3, nanos_per_hour = $4
         WHERE sandbox_id = $1 AND ended_at IS NULL",
    )
    .bind(sandbox.id.as_str())
    .bind(i64::from(sandbox.spec.resources.millicpus))
    .bind(sandbox.spec.resources.memory.0 as i64)
    .bind(sandbox.meter.rate.per_hour.nanos())
    .execute(connection)
    .await?;
    Ok(())
}

/// Closes the open interval, with the time and cost that the meter has gained since `before`.
pub(crate) async fn close(
    connection: &mut AnyConnection,
    before: &Meter,
    sandbox: &Sandbox,
) -> Result<()> {
    sqlx::query(
        "UPDATE cost_intervals SET ended_at = started_at + $2, cost_nanos = $3, closed_at = $4
         WHERE sandbox_id = $1 AND ended_at IS NULL",
    )
    .bind(sandbox.id.as_str())
    .bind((sandbox.meter.time - before.time).as_millis() as i64)
    .bind((sandbox.meter.cost - before.cost).nanos())
    .bind(Timestamp::now().as_millisecond())
    .execute(connection)
    .await?;
    Ok(())
}

impl Store {
    /// Adds busy time to the sandbox's open interval.
    pub async fn add_busy_time(&self, id: &SandboxId, busy: Duration) -> Result<()> {
        let add = sqlx::query("UPDATE cost_intervals SET busy_ms = busy_ms + $2 WHERE sandbox_id = $1 AND ended_at IS NULL")
            .bind(id.as_str())
            .bind(busy.as_millis() as i64);
        add.execute(&self.writes).with_timeout().await?;
        Ok(())
    }

    /// Oldest first.
    pub async fn intervals(&self, id: &SandboxId) -> Result<Vec<Interval>> {
        #[derive(sqlx::FromRow)]
        struct Row {
            backend: String,
            started_at: i64,
            ended_at: Option<i64>,
            nanos_per_hour: i64,
            busy_ms: i64,
        }
        let rows: Vec<Row> = sqlx::query_as(
            "SELECT backend, started_at, ended_at, nanos_per_hour, busy_ms FROM cost_intervals
             WHERE sandbox_id = $1 ORDER BY started_at",
        )
        .bind(id.as_str())
        .fetch_all(&self.reads)
        .with_timeout()
        .await?;
        let intervals = rows.into_iter().map(
            |Row { backend, started_at, ended_at, nanos_per_hour, busy_ms }| Interval {
                backend,
                started_at: time(started_at),
                ended_at: ended_at.map(time),
                rate: Rate { per_hour: Money::from_nanos(nanos_per_hour) },
                busy: Duration::from_millis(busy_ms.unsigned_abs()),
            },
        );
        Ok(intervals.collect())
    }
}
