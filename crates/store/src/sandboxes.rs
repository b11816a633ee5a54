//! Sandboxes' records. Their cost intervals follow their meters, in the same transaction.

use std::collections::HashSet;

use jiff::Timestamp;
use sandgate_model::{Sandbox, SandboxId};
use sqlx::{AnyConnection, AssertSqlSafe};

use crate::{Result, Store, intervals, time};

/// `record, check_at`
pub(crate) type Row = (String, Option<i64>);

pub(crate) fn parse((record, check_at): Row) -> Result<Sandbox> {
    Ok(Sandbox { check_at: check_at.map(time), ..serde_json::from_str(&record)? })
}

impl Store {
    /// False if the id is taken.
    pub async fn insert_sandbox(&self, sandbox: &Sandbox) -> Result<bool> {
        let mut transaction = self.writes.begin().await?;
        let inserted = sqlx::query(
            "INSERT INTO sandboxes
                 (id, owner, user_name, experiment, namespace, image, created_at, backend, node, state, check_at, record)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) ON CONFLICT DO NOTHING",
        )
        .bind(sandbox.id.as_str())
        .bind(&sandbox.owner)
        .bind(&sandbox.tags.user)
        .bind(&sandbox.tags.experiment)
        .bind(&sandbox.tags.namespace)
        .bind(&sandbox.image)
        .bind(sandbox.created_at.as_millisecond())
        .bind(&sandbox.placement.backend)
        .bind(&sandbox.placement.node)
        .bind(sandbox.state.to_string())
        .bind(sandbox.check_at.map(Timestamp::as_millisecond))
        .bind(serde_json::to_string(sandbox)?)
        .execute(&mut *transaction)
        .await?;
        if inserted.rows_affected() == 0 {
            return Ok(false);
        }
        if !sandbox.tags.labels.is_empty() {
            let rows = self.json_rows("$2");
            let insert = format!("INSERT INTO labels SELECT $1, value->>0, value->>1 FROM {rows}");
            sqlx::query(AssertSqlSafe(insert))
                .bind(sandbox.id.as_str())
                .bind(serde_json::to_string(&Vec::from_iter(&sandbox.tags.labels))?)
                .execute(&mut *transaction)
                .await?;
        }
        intervals::open(&mut transaction, sandbox).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Applies `change` with the row locked, and returns the sandbox as it then is, if there is one.
    pub async fn update_sandbox(
        &self,
        id: &SandboxId,
        change: impl FnOnce(&mut Sandbox),
    ) -> Result<Option<Sandbox>> {
        let mut transaction = self.writes.begin().await?;
        // A write that changes nothing is the one way to lock a row that both engines have.
        let row: Option<Row> = sqlx::query_as(
            "UPDATE sandboxes SET state = state WHERE id = $1 RETURNING record, check_at",
        )
        .bind(id.as_str())
        .fetch_optional(&mut *transaction)
        .await?;
        let Some(before) = row.map(parse).transpose()? else { return Ok(None) };

        let mut sandbox = before.clone();
        change(&mut sandbox);
        if sandbox != before {
            write(&mut transaction, &sandbox).await?;
            if (sandbox.meter.since, sandbox.meter.time) != (before.meter.since, before.meter.time)
            {
                intervals::close(&mut transaction, &before.meter, &sandbox).await?;
                intervals::open(&mut transaction, &sandbox).await?;
            }
            transaction.commit().await?;
        }
        Ok(Some(sandbox))
    }

    pub async fn sandbox(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let row = sqlx::query_as("SELECT record, check_at FROM sandboxes WHERE id = $1")
            .bind(id.as_str())
            .fetch_optional(&self.reads)
            .await?;
        row.map(parse).transpose()
    }

    /// Takes sandboxes whose `check_at` has come, and moves it to `until`, so that one replica looks at
    /// each and another takes over if that one dies.
    pub async fn claim_due(
        &self,
        node: &str,
        backends: &[&str],
        now: Timestamp,
        until: Timestamp,
        limit: u32,
    ) -> Result<Vec<Sandbox>> {
        let backends_table = self.json_strings("$4");
        let claim = format!(
            "UPDATE sandboxes SET check_at = $2
             WHERE check_at <= $1 AND id IN (
                 SELECT id FROM sandboxes
                 WHERE check_at <= $1 AND COALESCE(node, $3) = $3
                   AND backend IN (SELECT value FROM {backends_table})
                 ORDER BY check_at LIMIT $5)
             RETURNING record, check_at"
        );
        let rows = sqlx::query_as(AssertSqlSafe(claim))
            .bind(now.as_millisecond())
            .bind(until.as_millisecond())
            .bind(node)
            .bind(serde_json::to_string(backends)?)
            .bind(i64::from(limit))
            .fetch_all(&self.writes)
            .await?;
        rows.into_iter().map(parse).collect()
    }

    /// The ids of the sandboxes that may have a machine, on any backend.
    pub async fn sandboxes_with_machines(&self) -> Result<HashSet<String>> {
        let ids = sqlx::query_scalar("SELECT id FROM sandboxes WHERE check_at IS NOT NULL");
        Ok(HashSet::from_iter(ids.fetch_all(&self.reads).await?))
    }
}

async fn write(connection: &mut AnyConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query(
        "UPDATE sandboxes SET backend = $2, node = $3, state = $4, end_reason = $5, check_at = $6, record = $7
         WHERE id = $1",
    )
    .bind(sandbox.id.as_str())
    .bind(&sandbox.placement.backend)
    .bind(&sandbox.placement.node)
    .bind(sandbox.state.to_string())
    .bind(sandbox.end_reason.map(|reason| reason.to_string()))
    .bind(sandbox.check_at.map(Timestamp::as_millisecond))
    .bind(serde_json::to_string(sandbox)?)
    .execute(connection)
    .await?;
    Ok(())
}
