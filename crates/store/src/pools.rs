//! Which of a pool's sizes starts have been asking for.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::{InTime, Result, Store, time};

impl Store {
    /// Notes that these were asked for `now`, and gives when each was last, by fingerprint.
    pub async fn pool_demand(
        &self,
        asked_for: &[&str],
        now: Timestamp,
    ) -> Result<HashMap<String, Timestamp>> {
        for fingerprint in asked_for {
            sqlx::query(
                "INSERT INTO pool_demand VALUES ($1, $2) ON CONFLICT (fingerprint) DO UPDATE SET asked_at = $2",
            )
            .bind(*fingerprint)
            .bind(now.as_millisecond())
            .execute(&self.writes).in_time()
            .await?;
        }
        let select = sqlx::query_as("SELECT fingerprint, asked_at FROM pool_demand");
        let rows: Vec<(String, i64)> = select.fetch_all(&self.reads).in_time().await?;
        Ok(rows.into_iter().map(|(fingerprint, at)| (fingerprint, time(at))).collect())
    }
}
