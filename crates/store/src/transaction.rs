//! Transactions on sandboxes' rows.
//!
//! Saving a sandbox also opens and closes its cost intervals, and fails if a new interval would
//! exceed a budget. The *gate* is a single row that every start with a cap or a budget locks. To
//! avoid deadlocks, lock a sandbox before the gate.

use std::collections::HashMap;

use jiff::Timestamp;
use sandgate_model::{Sandbox, SandboxId, State, scheduling::Tally};
use sqlx::{Any, AssertSqlSafe, any::AnyArguments, query::Query};
use tokio::sync::SemaphorePermit;

use crate::{
    QueryTimeout, Result, Store, budgets, intervals, occupancy, record,
    sandboxes::{COLUMNS, SandboxRow},
};

macro_rules! update_row {
    ($condition:literal) => {
        concat!(
            "UPDATE sandboxes SET backend = $2, node = $3, state = $4, end_reason = $5, check_at = $6,
                 record = $7, machine = $8, waits_for = $9, reserved_until = $10, active = $11,
                 lease_until = $12, has_machine = $13, generation = $14
             WHERE id = $1",
            $condition
        )
    };
}

/// A transaction that rolls back when dropped.
pub struct Transaction<'a> {
    store: &'a Store,
    pub(crate) inner: sqlx::Transaction<'static, Any>,
    holds_gate: bool,
    /// The stored text of each locked record.
    locked: HashMap<SandboxId, String>,
    _permit: SemaphorePermit<'a>,
}

impl Store {
    pub async fn begin(&self) -> Result<Transaction<'_>> {
        let (inner, _permit) = self.limiter.acquire(self.writes.begin().with_timeout()).await?;
        Ok(Transaction { store: self, inner, holds_gate: false, locked: HashMap::new(), _permit })
    }

    /// Saves a change in one round trip, where a transaction takes four. Does nothing and returns false if
    /// the row is no longer `before`, or if the change touches the sandbox's cost intervals.
    pub async fn swap_sandbox(&self, before: &Sandbox, sandbox: &Sandbox) -> Result<bool> {
        if begins_new_interval(before, sandbox) || sandbox.spec.resources != before.spec.resources {
            return Ok(false);
        }
        let swap = with_changing_columns(
            update_row!(" AND record = $15"),
            sandbox,
            serde_json::to_string(sandbox)?,
        );
        let swap = swap.bind(serde_json::to_string(before)?).execute(&self.writes);
        Ok(self.limiter.acquire(swap.with_timeout()).await?.0.rows_affected() == 1)
    }
}

impl Transaction<'_> {
    pub async fn commit(self) -> Result<()> {
        Ok(self.inner.commit().with_timeout().await?)
    }

    pub async fn lock(&mut self, id: &SandboxId) -> Result<Option<Sandbox>> {
        self.lock_where("id = $1", id.as_str()).await
    }

    /// Locks the pool's oldest running sandbox that no other transaction has locked.
    pub async fn lock_pooled(&mut self, pool: &str) -> Result<Option<Sandbox>> {
        let skip_locked = self.store.skip_locked();
        let oldest = format!(
            "id = (SELECT id FROM sandboxes WHERE active = 1 AND pool = $1 AND state = 'running'
                   ORDER BY created_at LIMIT 1 {skip_locked})"
        );
        self.lock_where(&oldest, pool).await
    }

    /// Locks the gate, so no other start with a cap is admitted until this transaction ends.
    pub async fn tallies(&mut self) -> Result<Vec<Tally>> {
        self.lock_gate().await?;
        occupancy::tallies(&mut self.inner).with_timeout().await
    }

    /// False if the id is taken.
    pub async fn insert(&mut self, sandbox: &Sandbox) -> Result<bool> {
        self.insert_rows(sandbox).with_timeout().await
    }

    /// `before` is the sandbox as this transaction locked it.
    pub async fn save(&mut self, before: &Sandbox, sandbox: &Sandbox) -> Result<()> {
        self.update_rows(before, sandbox).with_timeout().await
    }

    async fn insert_rows(&mut self, sandbox: &Sandbox) -> Result<bool> {
        let insert = "INSERT INTO sandboxes
                 (id, backend, node, state, end_reason, check_at, record, machine, waits_for, reserved_until, active,
                  lease_until, has_machine, generation, owner, user_name, experiment, namespace, image, created_at, pool,
                  snapshot)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21,
                     $22)
             ON CONFLICT DO NOTHING";
        let inserted = with_changing_columns(insert, sandbox, serde_json::to_string(sandbox)?)
            .bind(&sandbox.owner)
            .bind(&sandbox.tags.user)
            .bind(&sandbox.tags.experiment)
            .bind(&sandbox.tags.namespace)
            .bind(&sandbox.image)
            .bind(sandbox.created_at.as_millisecond())
            .bind(&sandbox.placement.pool)
            .bind(sandbox.placement.snapshot.as_ref().map(ToString::to_string))
            .execute(&mut *self.inner)
            .await?;
        if inserted.rows_affected() == 0 {
            return Ok(false);
        }
        if !sandbox.tags.labels.is_empty() {
            let rows = self.store.json_rows("$2");
            let insert = format!("INSERT INTO labels SELECT $1, value->>0, value->>1 FROM {rows}");
            sqlx::query(AssertSqlSafe(insert))
                .bind(sandbox.id.as_str())
                .bind(serde_json::to_string(&Vec::from_iter(&sandbox.tags.labels))?)
                .execute(&mut *self.inner)
                .await?;
        }
        self.open_interval(sandbox).await?;
        Ok(true)
    }

    async fn update_rows(&mut self, before: &Sandbox, sandbox: &Sandbox) -> Result<()> {
        let record = match self.locked.get(&sandbox.id) {
            Some(stored) => record::rewrite(stored, before, sandbox)?,
            None => serde_json::to_string(sandbox)?,
        };
        with_changing_columns(update_row!(""), sandbox, record).execute(&mut *self.inner).await?;
        if begins_new_interval(before, sandbox) {
            if before.meter.since.is_some() {
                intervals::close(&mut self.inner, &before.meter, sandbox).await?;
            }
            self.open_interval(sandbox).await?;
        } else if sandbox.spec.resources != before.spec.resources {
            intervals::resize(&mut self.inner, sandbox).await?;
        }
        Ok(())
    }

    /// A sandbox that joins the queue is checked against its budgets too, so that a refusal comes before the wait.
    async fn open_interval(&mut self, sandbox: &Sandbox) -> Result<()> {
        if intervals::open(&mut self.inner, sandbox).await? || sandbox.state() == State::Queued {
            self.lock_gate().await?;
            budgets::check(&mut self.inner, sandbox, Timestamp::now()).await?;
        }
        Ok(())
    }

    /// Locks with an update that changes nothing, the only way to lock a row that works on both engines.
    async fn lock_where(&mut self, condition: &str, value: &str) -> Result<Option<Sandbox>> {
        let lock =
            format!("UPDATE sandboxes SET state = state WHERE {condition} RETURNING {COLUMNS}");
        let lock = sqlx::query_as(AssertSqlSafe(lock)).bind(value);
        let row: Option<SandboxRow> = lock.fetch_optional(&mut *self.inner).with_timeout().await?;
        let Some(row) = row else { return Ok(None) };
        let sandbox = row.parse()?;
        self.locked.insert(sandbox.id.clone(), row.record);
        Ok(Some(sandbox))
    }

    async fn lock_gate(&mut self) -> Result<()> {
        if !self.holds_gate {
            sqlx::query("UPDATE gate SET only_row = 1")
                .execute(&mut *self.inner)
                .with_timeout()
                .await?;
            self.holds_gate = true;
        }
        Ok(())
    }
}

fn begins_new_interval(before: &Sandbox, sandbox: &Sandbox) -> bool {
    sandbox.placement.backend != before.placement.backend
        || (sandbox.meter.since, sandbox.meter.time) != (before.meter.since, before.meter.time)
}

fn with_changing_columns(
    sql: &'static str,
    sandbox: &Sandbox,
    record: String,
) -> Query<'static, Any, AnyArguments> {
    sqlx::query(sql)
        .bind(sandbox.id.to_string())
        .bind(sandbox.placement.backend.clone())
        .bind(sandbox.placement.node.clone())
        .bind(sandbox.state().to_string())
        .bind(sandbox.phase.end_reason().map(|reason| reason.to_string()))
        .bind(sandbox.check_at.map(Timestamp::as_millisecond))
        .bind(record)
        .bind(sandbox.machine_id().to_string())
        .bind(sandbox.placement.waits_for.join(","))
        .bind(sandbox.reserved_until.as_millisecond())
        .bind(i64::from(sandbox.is_active()))
        .bind(sandbox.lease_until.map(Timestamp::as_millisecond))
        .bind(i64::from(sandbox.has_machine()))
        .bind(i64::from(sandbox.generation))
}
