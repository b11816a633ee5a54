//! Sandboxes' records.

use std::collections::HashSet;

use jiff::Timestamp;
use sandgate_model::{Phase, Sandbox, SandboxId, Start};
use sqlx::AssertSqlSafe;

use crate::{QueryTimeout, Result, Store, time};

/// The columns of a [`SandboxRow`].
pub(crate) const COLUMNS: &str = "record, generation, check_at, lease_until";

#[derive(sqlx::FromRow)]
pub(crate) struct SandboxRow {
    pub(crate) record: String,
    generation: i64,
    check_at: Option<i64>,
    lease_until: Option<i64>,
}

impl SandboxRow {
    pub(crate) fn parse(&self) -> Result<Sandbox> {
        let (check_at, lease_until) = (self.check_at.map(time), self.lease_until.map(time));
        let mut sandbox = Sandbox {
            generation: self.generation as u32,
            check_at,
            lease_until,
            ..serde_json::from_str(&self.record)?
        };
        // Older records do not say which kind of start it is. A resume is safe, since its failure keeps the files.
        if let Phase::Queued(start @ Start::Create) | Phase::Starting(start @ Start::Create) =
            &mut sandbox.phase
            && sandbox.started_at.is_some()
        {
            *start = Start::Resume;
        }
        Ok(sandbox)
    }
}

pub(crate) fn parse_rows(rows: Vec<SandboxRow>) -> Result<Vec<Sandbox>> {
    rows.iter().map(SandboxRow::parse).collect()
}

/// The sandboxes whose machines one gateway can reach.
pub struct Reach {
    pub node: String,
    pub backends: Vec<String>,
    /// See [`crate::Deployment::owns_since`].
    pub created_since: Timestamp,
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
        let select = format!("SELECT {COLUMNS} FROM sandboxes WHERE id = $1");
        let rows = sqlx::query_as(AssertSqlSafe(select)).bind(id.as_str());
        Ok(parse_rows(rows.fetch_all(&self.reads).with_timeout().await?)?.pop())
    }

    /// Takes a lease on sandboxes whose check is due, so that one replica checks each.
    pub async fn claim_due(
        &self,
        reach: &Reach,
        now: Timestamp,
        lease_until: Timestamp,
        limit: u32,
    ) -> Result<Vec<Sandbox>> {
        let (backends, skip_locked) = (self.json_strings("$4"), self.skip_locked());
        let is_due = "check_at <= $1 AND COALESCE(lease_until, 0) <= $1";
        let claim = format!(
            "UPDATE sandboxes SET lease_until = $2
             WHERE {is_due} AND id IN (
                 SELECT id FROM sandboxes
                 WHERE {is_due} AND COALESCE(node, $3) = $3 AND created_at >= $6
                   AND backend IN (SELECT value FROM {backends})
                 ORDER BY check_at LIMIT $5 {skip_locked})
             RETURNING {COLUMNS}"
        );
        let rows = sqlx::query_as(AssertSqlSafe(claim))
            .bind(now.as_millisecond())
            .bind(lease_until.as_millisecond())
            .bind(&reach.node)
            .bind(serde_json::to_string(&reach.backends)?)
            .bind(i64::from(limit))
            .bind(reach.created_since.as_millisecond());
        parse_rows(rows.fetch_all(&self.writes).with_timeout().await?)
    }

    /// Active sandboxes whose check is overdue: due and unleased since before `since`. `running`
    /// selects either the running ones or all the others.
    pub async fn overdue(&self, since: Timestamp, running: bool) -> Result<Vec<Sandbox>> {
        let select = format!(
            "SELECT {COLUMNS} FROM sandboxes
             WHERE check_at < $1 AND COALESCE(lease_until, 0) < $1 AND active = 1 AND state {} 'running'",
            if running { "=" } else { "<>" }
        );
        let rows = sqlx::query_as(AssertSqlSafe(select)).bind(since.as_millisecond());
        parse_rows(rows.fetch_all(&self.reads).with_timeout().await?)
    }

    /// The active sandboxes on this node.
    pub async fn active_on(&self, node: &str) -> Result<Vec<Sandbox>> {
        let select = format!("SELECT {COLUMNS} FROM sandboxes WHERE active = 1 AND node = $1");
        let rows = sqlx::query_as(AssertSqlSafe(select)).bind(node);
        parse_rows(rows.fetch_all(&self.reads).with_timeout().await?)
    }

    /// Renews the leases of those that are still queued or starting, and returns their ids. A start needs a
    /// check only when its lease ends.
    pub async fn renew_starts(
        &self,
        ids: &[&SandboxId],
        until: Timestamp,
    ) -> Result<HashSet<String>> {
        let ids_table = self.json_strings("$1");
        let renew = format!(
            "UPDATE sandboxes SET lease_until = $2, check_at = $2
             WHERE id IN (SELECT value FROM {ids_table}) AND state IN ('queued', 'starting') RETURNING id"
        );
        let renewed = sqlx::query_scalar(AssertSqlSafe(renew))
            .bind(serde_json::to_string(ids)?)
            .bind(until.as_millisecond());
        Ok(HashSet::from_iter(renewed.fetch_all(&self.writes).with_timeout().await?))
    }

    /// The ids of the sandboxes that may have a machine, on any backend.
    pub async fn sandboxes_with_machines(&self) -> Result<HashSet<String>> {
        let ids = sqlx::query_scalar("SELECT id FROM sandboxes WHERE has_machine = 1");
        Ok(HashSet::from_iter(ids.fetch_all(&self.reads).with_timeout().await?))
    }

    /// The ids of the machines that sandboxes may have on this backend.
    pub async fn machines(&self, backend: &str) -> Result<HashSet<String>> {
        let select = "SELECT machine FROM sandboxes WHERE has_machine = 1 AND backend = $1";
        let ids = sqlx::query_scalar(select).bind(backend);
        Ok(HashSet::from_iter(ids.fetch_all(&self.reads).with_timeout().await?))
    }

    /// During a rolling upgrade, older replicas remove machines without clearing `has_machine`.
    pub async fn repair_has_machine(&self) -> Result<()> {
        let update =
            "UPDATE sandboxes SET has_machine = 0 WHERE has_machine = 1 AND check_at IS NULL";
        sqlx::query(update).execute(&self.writes).with_timeout().await?;
        Ok(())
    }
}
