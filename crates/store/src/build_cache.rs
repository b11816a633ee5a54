//! The results of builds' steps, and the claims with which equal builds share one run.

use std::collections::HashMap;

use jiff::Timestamp;
use sandgate_model::{Login, Snapshot, SnapshotId};
use sqlx::AssertSqlSafe;

use crate::{QueryTimeout, Result, Store, time};

#[derive(Clone)]
pub struct CachedStep {
    pub snapshot: Snapshot,
    /// The default user and folder that a template's steps have set so far.
    pub login: Login,
}

/// What eviction needs to know of a cached step.
pub struct CacheEntry {
    pub key: String,
    pub owner: Option<String>,
    pub last_used: Timestamp,
    pub added_bytes: u64,
    /// A running build uses it.
    pub is_held: bool,
}

impl Store {
    pub async fn cached_steps(&self, keys: &[&str]) -> Result<HashMap<String, CachedStep>> {
        let select = format!(
            "SELECT build_cache.key, record, login FROM build_cache JOIN snapshots ON id = snapshot_id
             WHERE deleted = 0 AND build_cache.key IN (SELECT value FROM {})",
            self.json_strings("$1")
        );
        let rows = sqlx::query_as(AssertSqlSafe(select)).bind(serde_json::to_string(keys)?);
        let parse = |(key, snapshot, login): (String, String, String)| {
            Ok((
                key,
                CachedStep {
                    snapshot: serde_json::from_str(&snapshot)?,
                    login: serde_json::from_str(&login)?,
                },
            ))
        };
        rows.fetch_all(&self.reads).with_timeout().await?.into_iter().map(parse).collect()
    }

    /// False if the step is cached, or another build has claimed it and is still alive.
    pub async fn claim_step(
        &self,
        key: &str,
        owner: Option<&str>,
        holder: &str,
        now: Timestamp,
        lease: Timestamp,
    ) -> Result<bool> {
        let claim = sqlx::query(
            "INSERT INTO build_cache (key, owner, holder, lease) VALUES ($1, $2, $3, $4)
             ON CONFLICT (key) DO UPDATE SET holder = $3, lease = $4, snapshot_id = NULL
             WHERE (build_cache.snapshot_id IS NULL AND (build_cache.holder = $3 OR build_cache.lease < $5))
                OR EXISTS (SELECT 1 FROM snapshots WHERE id = build_cache.snapshot_id AND deleted = 1)",
        );
        let claim = claim.bind(key).bind(owner).bind(holder);
        let claim = claim.bind(lease.as_millisecond()).bind(now.as_millisecond());
        Ok(claim.execute(&self.writes).with_timeout().await?.rows_affected() == 1)
    }

    /// Replaces the step's claim, or its earlier result.
    pub async fn put_step(
        &self,
        key: &str,
        step: &CachedStep,
        added_bytes: u64,
        now: Timestamp,
    ) -> Result<()> {
        sqlx::query(
            "INSERT INTO build_cache VALUES ($1, $2, '', $3, $4, $5, $6)
             ON CONFLICT (key) DO UPDATE SET lease = $3, snapshot_id = $4, added_bytes = $5, login = $6",
        )
        .bind(key)
        .bind(&step.snapshot.owner)
        .bind(now.as_millisecond())
        .bind(step.snapshot.id.as_str())
        .bind(added_bytes as i64)
        .bind(serde_json::to_string(&step.login)?)
        .execute(&self.writes)
        .with_timeout()
        .await?;
        Ok(())
    }

    /// Removes a step's result, unless another has replaced it.
    pub async fn forget_step(&self, key: &str, result: &SnapshotId) -> Result<()> {
        let delete = sqlx::query("DELETE FROM build_cache WHERE key = $1 AND snapshot_id = $2");
        delete.bind(key).bind(result.as_str()).execute(&self.writes).with_timeout().await?;
        Ok(())
    }

    pub async fn hold_snapshots(
        &self,
        holder: &str,
        ids: &[SnapshotId],
        lease: Timestamp,
    ) -> Result<()> {
        // SQLite needs the `WHERE` to parse what follows.
        let hold = format!(
            "INSERT INTO build_holds SELECT DISTINCT $2, value, $3 FROM {} WHERE 1 = 1
             ON CONFLICT (snapshot_id, holder) DO NOTHING",
            self.json_strings("$1")
        );
        let hold = sqlx::query(AssertSqlSafe(hold)).bind(serde_json::to_string(ids)?).bind(holder);
        hold.bind(lease.as_millisecond()).execute(&self.writes).with_timeout().await?;
        Ok(())
    }

    /// Sets the lease of a build's holds, and of its claims among `keys`. The cached steps among
    /// `keys` count as used `now`.
    pub async fn lease_steps(
        &self,
        holder: &str,
        keys: &[&str],
        now: Timestamp,
        lease: Timestamp,
    ) -> Result<()> {
        let steps = format!(
            "UPDATE build_cache SET lease = CASE WHEN snapshot_id IS NULL THEN $3 ELSE $4 END
             WHERE key IN (SELECT value FROM {}) AND (holder = $2 OR snapshot_id IS NOT NULL)",
            self.json_strings("$1")
        );
        let steps =
            sqlx::query(AssertSqlSafe(steps)).bind(serde_json::to_string(keys)?).bind(holder);
        let steps = steps.bind(lease.as_millisecond()).bind(now.as_millisecond());
        steps.execute(&self.writes).with_timeout().await?;
        let holds = sqlx::query("UPDATE build_holds SET lease = $2 WHERE holder = $1");
        holds
            .bind(holder)
            .bind(lease.as_millisecond())
            .execute(&self.writes)
            .with_timeout()
            .await?;
        Ok(())
    }

    /// One owner's steps or everybody's, without those that a template names. The most recently used
    /// come first, and a step before the steps that were built on it.
    pub async fn cache_entries(
        &self,
        owner: Option<&str>,
        now: Timestamp,
    ) -> Result<Vec<CacheEntry>> {
        let rows = sqlx::query_as(
            "SELECT key, snapshots.owner, lease, added_bytes,
                    (SELECT COUNT(*) FROM build_holds AS hold WHERE hold.snapshot_id = id AND hold.lease >= $2)
             FROM build_cache JOIN snapshots ON id = snapshot_id
             WHERE deleted = 0 AND expires_at IS NOT NULL AND ($1 IS NULL OR snapshots.owner = $1)
             ORDER BY lease DESC, created_at",
        );
        let entry = |(key, owner, lease, bytes, holds): (_, _, i64, i64, i64)| CacheEntry {
            key,
            owner,
            last_used: time(lease),
            added_bytes: bytes as u64,
            is_held: holds > 0,
        };
        let rows = rows.bind(owner).bind(now.as_millisecond()).fetch_all(&self.reads);
        Ok(rows.with_timeout().await?.into_iter().map(entry).collect())
    }

    /// Marks the snapshots of these steps as deleted, unless a build or a template has taken them
    /// meanwhile. Also removes the claims and holds that have lapsed.
    pub async fn evict_steps(&self, keys: &[&str], now: Timestamp) -> Result<()> {
        for lapsed in [
            "DELETE FROM build_cache WHERE snapshot_id IS NULL AND lease < $1",
            "DELETE FROM build_holds WHERE lease < $1",
        ] {
            sqlx::query(lapsed)
                .bind(now.as_millisecond())
                .execute(&self.writes)
                .with_timeout()
                .await?;
        }
        let evict = format!(
            "UPDATE snapshots SET deleted = 1 WHERE expires_at IS NOT NULL
               AND id IN (SELECT snapshot_id FROM build_cache WHERE key IN (SELECT value FROM {}))
               AND NOT EXISTS (SELECT 1 FROM build_holds WHERE snapshot_id = snapshots.id)",
            self.json_strings("$1")
        );
        let evict = sqlx::query(AssertSqlSafe(evict)).bind(serde_json::to_string(keys)?);
        evict.execute(&self.writes).with_timeout().await?;
        Ok(())
    }
}
