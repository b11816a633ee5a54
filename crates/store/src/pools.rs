//! When each size class of a pool was last requested.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::{QueryTimeout, Result, Store, time};

impl Store {
    /// Records that these fingerprints were requested at `now`. Returns the last request time of
    /// every fingerprint.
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
            .execute(&self.writes).with_timeout()
            .await?;
        }
        let select = sqlx::query_as("SELECT fingerprint, asked_at FROM pool_demand");
        let rows: Vec<(String, i64)> = select.fetch_all(&self.reads).with_timeout().await?;
        Ok(rows.into_iter().map(|(fingerprint, at)| (fingerprint, time(at))).collect())
    }
}
