//! Snapshots' records.

use std::collections::HashMap;

use jiff::Timestamp;
use sandgate_model::{Snapshot, SnapshotId};
use sqlx::AssertSqlSafe;

use crate::{QueryTimeout, Result, Store, parse_all, time};

/// What the sandboxes' records say of a snapshot.
#[derive(Clone, Copy, Default)]
pub struct SnapshotUse {
    pub last_start: Option<Timestamp>,
    /// A sandbox that was started from it has not ended, or keeps its files.
    pub is_in_use: bool,
}

impl Store {
    /// The snapshot is in no list until [`Store::update_snapshot`] removes its expiry.
    pub async fn insert_snapshot(&self, snapshot: &Snapshot, expires_at: Timestamp) -> Result<()> {
        sqlx::query(
            "INSERT INTO snapshots (id, owner, created_at, record, expires_at) VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(snapshot.id.as_str())
        .bind(&snapshot.owner)
        .bind(snapshot.created_at.as_millisecond())
        .bind(serde_json::to_string(snapshot)?)
        .bind(expires_at.as_millisecond())
        .execute(&self.writes).with_timeout()
        .await?;
        Ok(())
    }

    /// Extends the snapshot's expiry to `until`, if it has an earlier expiry.
    pub async fn extend_snapshot(&self, id: &SnapshotId, until: Timestamp) -> Result<()> {
        let update =
            sqlx::query("UPDATE snapshots SET expires_at = $2 WHERE id = $1 AND expires_at < $2");
        update
            .bind(id.as_str())
            .bind(until.as_millisecond())
            .execute(&self.writes)
            .with_timeout()
            .await?;
        Ok(())
    }

    /// False if the snapshot has been deleted, or has expired and is being removed.
    pub async fn update_snapshot(
        &self,
        snapshot: &Snapshot,
        expires_at: Option<Timestamp>,
    ) -> Result<bool> {
        let updated = sqlx::query(
            "UPDATE snapshots SET record = $2, expires_at = $3 WHERE id = $1 AND deleted = 0",
        )
        .bind(snapshot.id.as_str())
        .bind(serde_json::to_string(snapshot)?)
        .bind(expires_at.map(Timestamp::as_millisecond))
        .execute(&self.writes)
        .with_timeout()
        .await?;
        Ok(updated.rows_affected() == 1)
    }

    /// Changes the record alone, also of a deleted snapshot. Returns whether the snapshot is still wanted.
    pub async fn rewrite_snapshot(&self, snapshot: &Snapshot) -> Result<bool> {
        let update =
            sqlx::query_scalar("UPDATE snapshots SET record = $2 WHERE id = $1 RETURNING deleted");
        let update = update.bind(snapshot.id.as_str()).bind(serde_json::to_string(snapshot)?);
        let deleted: Vec<i64> = update.fetch_all(&self.writes).with_timeout().await?;
        Ok(deleted == [0])
    }

    pub async fn snapshot_uses(&self, ids: &[&SnapshotId]) -> Result<HashMap<String, SnapshotUse>> {
        let select = format!(
            "SELECT value, (SELECT MAX(created_at) FROM sandboxes WHERE snapshot = value),
                    (SELECT id FROM sandboxes WHERE snapshot = value AND check_at IS NOT NULL LIMIT 1)
             FROM {}",
            self.json_strings("$1")
        );
        let rows = sqlx::query_as(AssertSqlSafe(select)).bind(serde_json::to_string(ids)?);
        let parse = |(id, last, live): (String, Option<i64>, Option<String>)| {
            (id, SnapshotUse { last_start: last.map(time), is_in_use: live.is_some() })
        };
        Ok(rows.fetch_all(&self.reads).with_timeout().await?.into_iter().map(parse).collect())
    }

    pub async fn snapshot(&self, id: &SnapshotId) -> Result<Option<Snapshot>> {
        let records =
            sqlx::query_scalar("SELECT record FROM snapshots WHERE id = $1 AND deleted = 0")
                .bind(id.as_str())
                .fetch_all(&self.reads);
        Ok(parse_all(&records.with_timeout().await?)?.pop())
    }

    /// One owner's snapshots or everybody's, newest first.
    pub async fn snapshots(&self, owner: Option<&str>) -> Result<Vec<Snapshot>> {
        let records = sqlx::query_scalar(
            "SELECT record FROM snapshots WHERE deleted = 0 AND expires_at IS NULL AND ($1 IS NULL OR owner = $1)
             ORDER BY created_at DESC, id",
        )
        .bind(owner)
        .fetch_all(&self.reads).with_timeout()
        .await?;
        parse_all(&records)
    }

    /// Counts what [`Store::snapshots`] lists for this owner. `None` means callers without a key.
    pub async fn count_snapshots(&self, owner: Option<&str>) -> Result<u64> {
        self.count_owned(
            "SELECT COUNT(*) FROM snapshots WHERE deleted = 0 AND expires_at IS NULL AND COALESCE(owner, '') = $1",
            owner,
        )
        .await
    }

    /// Afterwards only [`Store::deleted_snapshots`] returns the snapshot.
    pub async fn mark_snapshot_deleted(&self, id: &SnapshotId) -> Result<Option<Snapshot>> {
        let mark =
            sqlx::query_scalar("UPDATE snapshots SET deleted = 1 WHERE id = $1 RETURNING record");
        Ok(parse_all(&mark.bind(id.as_str()).fetch_all(&self.writes).with_timeout().await?)?.pop())
    }

    /// As [`Store::mark_snapshot_deleted`], unless the snapshot is a template's. Returns that template's name.
    pub async fn delete_unnamed_snapshot(&self, id: &SnapshotId) -> Result<Option<String>> {
        let mut transaction = self.begin().await?;
        let mark = sqlx::query("UPDATE snapshots SET deleted = 1 WHERE id = $1").bind(id.as_str());
        mark.execute(&mut *transaction.inner).with_timeout().await?;
        let select =
            sqlx::query_scalar("SELECT name FROM templates WHERE snapshot_id = $1 LIMIT 1");
        match select
            .bind(id.as_str())
            .fetch_optional(&mut *transaction.inner)
            .with_timeout()
            .await?
        {
            None => transaction.commit().await.map(|()| None),
            name => Ok(name),
        }
    }

    /// Marks the expired snapshots that no build needs as deleted, and returns all
    /// snapshots that are marked as deleted.
    pub async fn deleted_snapshots(&self, now: Timestamp) -> Result<Vec<Snapshot>> {
        let expire = sqlx::query(
            "UPDATE snapshots SET deleted = 1 WHERE expires_at < $1 AND deleted = 0
               AND NOT EXISTS (SELECT 1 FROM build_cache WHERE snapshot_id = snapshots.id)
               AND NOT EXISTS (SELECT 1 FROM build_holds WHERE snapshot_id = snapshots.id AND lease >= $1)",
        );
        expire.bind(now.as_millisecond()).execute(&self.writes).with_timeout().await?;
        let records = sqlx::query_scalar("SELECT record FROM snapshots WHERE deleted = 1");
        parse_all(&records.fetch_all(&self.reads).with_timeout().await?)
    }

    pub async fn forget_snapshot(&self, id: &SnapshotId) -> Result<()> {
        sqlx::query("DELETE FROM snapshots WHERE id = $1")
            .bind(id.as_str())
            .execute(&self.writes)
            .with_timeout()
            .await?;
        Ok(())
    }
}
