//! Each sandbox's latest push to a registry.

use jiff::Timestamp;
use sandgate_model::SandboxId;
use serde::{Deserialize, Serialize};

use crate::{QueryTimeout, Result, Store, parse_all};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Commit {
    pub sandbox: SandboxId,
    pub image: String,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// Why it failed.
    pub error: Option<String>,
}

impl Store {
    pub async fn put_commit(&self, commit: &Commit) -> Result<()> {
        sqlx::query(
            "INSERT INTO commits VALUES ($1, $2) ON CONFLICT (sandbox_id) DO UPDATE SET record = $2",
        )
        .bind(commit.sandbox.as_str())
        .bind(serde_json::to_string(commit)?)
        .execute(&self.writes).with_timeout()
        .await?;
        Ok(())
    }

    pub async fn last_commit(&self, sandbox: &SandboxId) -> Result<Option<Commit>> {
        let records = sqlx::query_scalar("SELECT record FROM commits WHERE sandbox_id = $1")
            .bind(sandbox.as_str())
            .fetch_all(&self.reads)
            .with_timeout()
            .await?;
        Ok(parse_all(&records)?.pop())
    }
}
