//! Sandboxes' records.

use std::collections::HashSet;

use jiff::Timestamp;
use sandgate_model::{Sandbox, SandboxId};
use sqlx::AssertSqlSafe;

use crate::{Result, Store, in_time, time};

/// `record, check_at`
pub(crate) type Row = (String, Option<i64>);

pub(crate) fn parse((record, check_at): Row) -> Result<Sandbox> {
    Ok(Sandbox { check_at: check_at.map(time), ..serde_json::from_str(&record)? })
}

impl Store {
    /// Applies `change` with the row locked, and returns the sandbox as it then is, if there is one.
    pub async fn update_sandbox(
        &self,
        id: &SandboxId,
        change: impl FnOnce(&mut Sandbox),
    ) -> Result<Option<Sandbox>> {
        let mut transaction = self.begin().await?;
        let Some(before) = transaction.lock(id).await? else { return Ok(None) };
        let mut sandbox = before.clone();
        change(&mut sandbox);
        if sandbox != before {
            transaction.save(&before, &sandbox).await?;
            transaction.commit().await?;
        }
        Ok(Some(sandbox))
    }

    pub async fn sandbox(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let row = sqlx::query_as("SELECT record, check_at FROM sandboxes WHERE id = $1")
            .bind(id.as_str())
            .fetch_optional(&self.reads);
        in_time(row).await?.map(parse).transpose()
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
        let (backends_table, unless_locked) = (self.json_strings("$4"), self.unless_locked());
        let claim = format!(
            "UPDATE sandboxes SET check_at = $2
             WHERE check_at <= $1 AND id IN (
                 SELECT id FROM sandboxes
                 WHERE check_at <= $1 AND COALESCE(node, $3) = $3
                   AND backend IN (SELECT value FROM {backends_table})
                 ORDER BY check_at LIMIT $5 {unless_locked})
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

    /// Running sandboxes that were due for a look before this time.
    pub async fn running_but_unchecked(&self, due_before: Timestamp) -> Result<Vec<Sandbox>> {
        let select =
            "SELECT record, check_at FROM sandboxes WHERE check_at < $1 AND state = 'running'";
        let rows = sqlx::query_as(select).bind(due_before.as_millisecond());
        rows.fetch_all(&self.reads).await?.into_iter().map(parse).collect()
    }

    /// Moves `check_at` of those that are still queued or starting, and returns their ids.
    pub async fn renew_starts(
        &self,
        ids: &[&SandboxId],
        until: Timestamp,
    ) -> Result<HashSet<String>> {
        let ids_table = self.json_strings("$1");
        let renew = format!(
            "UPDATE sandboxes SET check_at = $2
             WHERE id IN (SELECT value FROM {ids_table}) AND state IN ('queued', 'starting') RETURNING id"
        );
        let renewed = sqlx::query_scalar(AssertSqlSafe(renew))
            .bind(serde_json::to_string(ids)?)
            .bind(until.as_millisecond());
        Ok(HashSet::from_iter(renewed.fetch_all(&self.writes).await?))
    }

    /// The ids of the sandboxes that may have a machine, on any backend.
    pub async fn sandboxes_with_machines(&self) -> Result<HashSet<String>> {
        let ids = sqlx::query_scalar("SELECT id FROM sandboxes WHERE check_at IS NOT NULL");
        Ok(HashSet::from_iter(ids.fetch_all(&self.reads).await?))
    }

    /// The ids of the machines that sandboxes may have on this backend.
    pub async fn machines(&self, backend: &str) -> Result<HashSet<String>> {
        let select = "SELECT machine FROM sandboxes WHERE check_at IS NOT NULL AND backend = $1";
        let ids = sqlx::query_scalar(select).bind(backend);
        Ok(HashSet::from_iter(ids.fetch_all(&self.reads).await?))
    }
}
