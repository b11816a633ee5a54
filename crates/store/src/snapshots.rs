//! Snapshots' records.

use jiff::Timestamp;
use sandgate_model::{Snapshot, SnapshotId};

use crate::{Result, Store, in_time, parse_all};

impl Store {
    /// One that expires is in no list, and counts as deleted from then on.
    pub async fn insert_snapshot(
        &self,
        snapshot: &Snapshot,
        expires_at: Option<Timestamp>,
    ) -> Result<()> {
        sqlx::query(
            "INSERT INTO snapshots (id, owner, created_at, record, expires_at) VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(snapshot.id.as_str())
        .bind(&snapshot.owner)
        .bind(snapshot.created_at.as_millisecond())
        .bind(serde_json::to_string(snapshot)?)
.bind(expires_at.map(Timestamp::as_millisecond))
        .execute(&self.writes)
        .await?;
        Ok(())
    }

    pub async fn snapshot(&self, id: &SnapshotId) -> Result<Option<Snapshot>> {
        let records =
            sqlx::query_scalar("SELECT record FROM snapshots WHERE id = $1 AND deleted = 0")
                .bind(id.as_str())
                .fetch_all(&self.reads);
        Ok(parse_all(&in_time(records).await?)?.pop())
    }

    /// One owner's snapshots or everybody's, newest first.
    pub async fn snapshots(&self, owner: Option<&str>) -> Result<Vec<Snapshot>> {
        let records = sqlx::query_scalar(
            "SELECT record FROM snapshots WHERE deleted = 0 AND expires_at IS NULL AND ($1 IS NULL OR owner = $1)
             ORDER BY created_at DESC, id",
        )
        .bind(owner)
        .fetch_all(&self.reads)
        .await?;
        parse_all(&records)
    }

    /// As many as [`Store::snapshots`] lists for this owner, where `None` is the callers without a key.
    pub async fn count_snapshots(&self, owner: Option<&str>) -> Result<u64> {
        self.count_owned(
            "SELECT COUNT(*) FROM snapshots WHERE deleted = 0 AND expires_at IS NULL AND COALESCE(owner, '') = $1",
            owner,
        )
        .await
    }

    /// From then on only [`Store::deleted_snapshots`] finds it.
    pub async fn mark_snapshot_deleted(&self, id: &SnapshotId) -> Result<()> {
        sqlx::query("UPDATE snapshots SET deleted = 1 WHERE id = $1")
            .bind(id.as_str())
            .execute(&self.writes)
            .await?;
        Ok(())
    }

    pub async fn deleted_snapshots(&self, now: Timestamp) -> Result<Vec<Snapshot>> {
        let select = "SELECT record FROM snapshots WHERE deleted = 1 OR expires_at < $1";
        let records = sqlx::query_scalar(select).bind(now.as_millisecond());
        parse_all(&records.fetch_all(&self.reads).await?)
    }

    pub async fn forget_snapshot(&self, id: &SnapshotId) -> Result<()> {
        sqlx::query("DELETE FROM snapshots WHERE id = $1")
            .bind(id.as_str())
            .execute(&self.writes)
            .await?;
        Ok(())
    }
}
