//! Snapshots' records.

use sandgate_model::{Snapshot, SnapshotId};

use crate::{Result, Store, parse_all};

impl Store {
    pub async fn insert_snapshot(&self, snapshot: &Snapshot) -> Result<()> {
        sqlx::query(
            "INSERT INTO snapshots (id, owner, created_at, record) VALUES ($1, $2, $3, $4)",
        )
        .bind(snapshot.id.as_str())
        .bind(&snapshot.owner)
        .bind(snapshot.created_at.as_millisecond())
        .bind(serde_json::to_string(snapshot)?)
        .execute(&self.writes)
        .await?;
        Ok(())
    }

    pub async fn snapshot(&self, id: &SnapshotId) -> Result<Option<Snapshot>> {
        let records =
            sqlx::query_scalar("SELECT record FROM snapshots WHERE id = $1 AND deleted = 0")
                .bind(id.as_str())
                .fetch_all(&self.reads)
                .await?;
        Ok(parse_all(&records)?.pop())
    }

    /// One owner's snapshots or everybody's, newest first.
    pub async fn snapshots(&self, owner: Option<&str>) -> Result<Vec<Snapshot>> {
        let records = sqlx::query_scalar(
            "SELECT record FROM snapshots WHERE deleted = 0 AND ($1 IS NULL OR owner = $1) ORDER BY created_at DESC, id",
        )
        .bind(owner)
        .fetch_all(&self.reads)
        .await?;
        parse_all(&records)
    }

    /// From then on only [`Store::deleted_snapshots`] finds it.
    pub async fn mark_snapshot_deleted(&self, id: &SnapshotId) -> Result<()> {
        sqlx::query("UPDATE snapshots SET deleted = 1 WHERE id = $1")
            .bind(id.as_str())
            .execute(&self.writes)
            .await?;
        Ok(())
    }

    pub async fn deleted_snapshots(&self) -> Result<Vec<Snapshot>> {
        let records = sqlx::query_scalar("SELECT record FROM snapshots WHERE deleted = 1");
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
