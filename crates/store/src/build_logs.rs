//! The logs of builds that callers poll for. They are in the database, since any replica may be asked.

use jiff::Timestamp;
use sandgate_model::TemplateId;
use serde::{Serialize, de::DeserializeOwned};

use crate::{QueryTimeout, Result, Store, parse_all};

impl Store {
    /// Safe to repeat with the same `batch` number.
    pub async fn put_log_batch(
        &self,
        build: &TemplateId,
        batch: u32,
        lines: &[impl Serialize],
        now: Timestamp,
    ) -> Result<()> {
        sqlx::query(
            "INSERT INTO build_logs VALUES ($1, $2, $3, $4) ON CONFLICT (template_id, batch) DO UPDATE SET lines = $4",
        )
        .bind(build.as_str())
        .bind(i64::from(batch))
        .bind(now.as_millisecond())
        .bind(serde_json::to_string(lines)?)
        .execute(&self.writes)
        .with_timeout()
        .await?;
        Ok(())
    }

    pub async fn build_log<T: DeserializeOwned>(&self, build: &TemplateId) -> Result<Vec<T>> {
        let batches = sqlx::query_scalar(
            "SELECT lines FROM build_logs WHERE template_id = $1 ORDER BY batch",
        );
        let batches = batches.bind(build.as_str()).fetch_all(&self.reads).with_timeout().await?;
        Ok(parse_all::<Vec<T>>(&batches)?.into_iter().flatten().collect())
    }

    /// Erases each log whose last batch is older than `before`.
    pub async fn erase_build_logs(&self, before: Timestamp) -> Result<()> {
        let erase = sqlx::query(
            "DELETE FROM build_logs WHERE template_id IN (
                 SELECT template_id FROM build_logs GROUP BY template_id HAVING MAX(written_at) < $1)",
        );
        erase.bind(before.as_millisecond()).execute(&self.writes).with_timeout().await?;
        Ok(())
    }
}
