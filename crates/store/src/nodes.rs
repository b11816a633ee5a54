//! Heartbeats of the nodes, which are the data folders that hold local sandboxes.

use jiff::Timestamp;

use crate::{QueryTimeout, Result, Store, time};

/// A node whose gateways have all missed their heartbeat.
pub struct LostNode {
    pub name: String,
    pub seen_at: Timestamp,
}

impl Store {
    pub async fn put_heartbeat(&self, node: &str, now: Timestamp, until: Timestamp) -> Result<()> {
        sqlx::query(
            "INSERT INTO nodes VALUES ($1, $2, $3) ON CONFLICT (name) DO UPDATE SET seen_at = $2, alive_until = $3",
        )
        .bind(node)
        .bind(now.as_millisecond())
        .bind(until.as_millisecond())
        .execute(&self.writes)
        .with_timeout()
        .await?;
        Ok(())
    }

    pub async fn lost_nodes(&self, now: Timestamp) -> Result<Vec<LostNode>> {
        #[derive(sqlx::FromRow)]
        struct Row {
            name: String,
            seen_at: i64,
        }
        let select = sqlx::query_as("SELECT name, seen_at FROM nodes WHERE alive_until < $1");
        let rows = select.bind(now.as_millisecond()).fetch_all(&self.reads).with_timeout().await?;
        let node = |Row { name, seen_at }| LostNode { name, seen_at: time(seen_at) };
        Ok(rows.into_iter().map(node).collect())
    }

    /// Does nothing if the node has come back.
    pub async fn forget_node(&self, node: &LostNode) -> Result<()> {
        let delete = sqlx::query("DELETE FROM nodes WHERE name = $1 AND seen_at = $2");
        let delete = delete.bind(&node.name).bind(node.seen_at.as_millisecond());
        delete.execute(&self.writes).with_timeout().await?;
        Ok(())
    }
}
