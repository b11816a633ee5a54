//! API keys, of which only hashes are kept.

use jiff::Timestamp;

use crate::{QueryTimeout, Result, Store, time};

#[derive(Clone, Debug)]
pub struct Key {
    pub name: String,
    pub sha256: String,
    pub admin: bool,
    pub created_at: Timestamp,
    pub revoked_at: Option<Timestamp>,
}

impl Store {
    /// False if a key that is not revoked has this name.
    pub async fn insert_key(&self, key: &Key) -> Result<bool> {
        let inserted = sqlx::query(
            "INSERT INTO api_keys VALUES ($1, $2, $3, $4, NULL) ON CONFLICT DO NOTHING",
        )
        .bind(&key.sha256)
        .bind(&key.name)
        .bind(i64::from(key.admin))
        .bind(key.created_at.as_millisecond())
        .execute(&self.writes)
        .with_timeout()
        .await?;
        Ok(inserted.rows_affected() == 1)
    }

    /// False if no key in use has this name.
    pub async fn revoke_key(&self, name: &str, now: Timestamp) -> Result<bool> {
        let revoked = sqlx::query(
            "UPDATE api_keys SET revoked_at = $2 WHERE name = $1 AND revoked_at IS NULL",
        )
        .bind(name)
        .bind(now.as_millisecond())
        .execute(&self.writes)
        .with_timeout()
        .await?;
        Ok(revoked.rows_affected() == 1)
    }

    /// Every key that was ever made, oldest first.
    pub async fn keys(&self) -> Result<Vec<Key>> {
        #[derive(sqlx::FromRow)]
        struct Row {
            name: String,
            sha256: String,
            admin: i64,
            created_at: i64,
            revoked_at: Option<i64>,
        }
        let rows: Vec<Row> = sqlx::query_as(
            "SELECT name, sha256, admin, created_at, revoked_at FROM api_keys ORDER BY created_at",
        )
        .fetch_all(&self.reads)
        .with_timeout()
        .await?;
        let keys =
            rows.into_iter().map(|Row { name, sha256, admin, created_at, revoked_at }| Key {
                name,
                sha256,
                admin: admin != 0,
                created_at: time(created_at),
                revoked_at: revoked_at.map(time),
            });
        Ok(keys.collect())
    }
}
