//! The catalogue of environments. An entry with no owner is shared.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{QueryTimeout, Result, Store, time};

/// A named image, with its author's description and tags.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Environment {
    pub name: String,
    pub image: String,
    pub author: String,
    pub description: String,
    pub tags: Vec<String>,
    pub extra: Option<Map<String, Value>>,
}

#[derive(Clone, Debug)]
pub struct CatalogueEntry {
    pub environment: Environment,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

impl Store {
    /// Replaces the owner's entry of that name, if there is one.
    pub async fn put_environment(
        &self,
        owner: Option<&str>,
        environment: Environment,
        now: Timestamp,
    ) -> Result<CatalogueEntry> {
        let created_at = sqlx::query_scalar(
            "INSERT INTO environments VALUES ($1, $2, $3, $3, $4)
             ON CONFLICT (owner, name) DO UPDATE SET updated_at = $3, record = $4
             RETURNING created_at",
        )
        .bind(owner.unwrap_or_default())
        .bind(&environment.name)
        .bind(now.as_millisecond())
        .bind(serde_json::to_string(&environment)?)
        .fetch_one(&self.writes)
        .with_timeout()
        .await?;
        Ok(CatalogueEntry { environment, created_at: time(created_at), updated_at: now })
    }

    /// The owner's entries and the shared ones, sorted by name. An owner's entry hides a shared
    /// entry of the same name. `named` selects a single entry.
    pub async fn environments(
        &self,
        owner: Option<&str>,
        named: Option<&str>,
    ) -> Result<Vec<CatalogueEntry>> {
        #[derive(sqlx::FromRow)]
        struct Row {
            record: String,
            created_at: i64,
            updated_at: i64,
        }
        let rows: Vec<Row> = sqlx::query_as(
            "SELECT record, created_at, updated_at FROM environments
             WHERE owner IN ($1, '') AND ($2 IS NULL OR name = $2) ORDER BY name, owner DESC",
        )
        .bind(owner.unwrap_or_default())
        .bind(named)
        .fetch_all(&self.reads)
        .with_timeout()
        .await?;
        let entries = rows.into_iter().map(|Row { record, created_at, updated_at }| {
            let (created_at, updated_at) = (time(created_at), time(updated_at));
            Ok(CatalogueEntry {
                environment: serde_json::from_str(&record)?,
                created_at,
                updated_at,
            })
        });
        let mut entries = entries.collect::<Result<Vec<_>>>()?;
        entries.dedup_by(|later, first| later.environment.name == first.environment.name);
        Ok(entries)
    }

    /// False if the owner has no such entry.
    pub async fn delete_environment(&self, owner: Option<&str>, name: &str) -> Result<bool> {
        let deleted = sqlx::query("DELETE FROM environments WHERE owner = $1 AND name = $2")
            .bind(owner.unwrap_or_default())
            .bind(name)
            .execute(&self.writes)
            .with_timeout()
            .await?;
        Ok(deleted.rows_affected() == 1)
    }
}
