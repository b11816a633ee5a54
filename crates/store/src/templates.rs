//! Templates' records. A template that is based on a snapshot is deleted with that snapshot.

use sandgate_model::{SnapshotId, Template, TemplateId};

use crate::{QueryTimeout, Result, Store, parse_all, record};

impl Store {
    pub async fn insert_template(&self, template: &Template) -> Result<()> {
        sqlx::query("INSERT INTO templates VALUES ($1, $2, $3, $4, $5, $6)")
            .bind(template.id.as_str())
            .bind(&template.owner)
            .bind(&template.name)
            .bind(template.created_at.as_millisecond())
            .bind(template.snapshot().map(SnapshotId::to_string))
            .bind(serde_json::to_string(template)?)
            .execute(&self.writes)
            .with_timeout()
            .await?;
        Ok(())
    }

    /// Replaces the template. Returns false if the stored record no longer equals `seen`.
    pub async fn replace_template(&self, seen: &Template, template: &Template) -> Result<bool> {
        let select = sqlx::query_scalar("SELECT record FROM templates WHERE id = $1");
        let stored: Option<String> =
            select.bind(seen.id.as_str()).fetch_optional(&self.writes).with_timeout().await?;
        let is_as_seen =
            |text: &String| serde_json::from_str(text).is_ok_and(|it: Template| it == *seen);
        let Some(stored) = stored.filter(is_as_seen) else { return Ok(false) };
        let replaced = sqlx::query(
            "UPDATE templates SET snapshot_id = $3, record = $4 WHERE id = $1 AND record = $2",
        )
        .bind(seen.id.as_str())
        .bind(&stored)
        .bind(template.snapshot().map(SnapshotId::to_string))
        .bind(record::rewrite(&stored, seen, template)?)
        .execute(&self.writes)
        .with_timeout()
        .await?;
        Ok(replaced.rows_affected() > 0)
    }

    /// One owner's builds under this name, newest first.
    pub async fn templates(&self, owner: Option<&str>, name: &str) -> Result<Vec<Template>> {
        let records = sqlx::query_scalar(
            "SELECT record FROM templates WHERE name = $2 AND COALESCE(owner, '') = $1
             ORDER BY created_at DESC, id DESC",
        )
        .bind(owner.unwrap_or_default())
        .bind(name);
        parse_all(&records.fetch_all(&self.reads).with_timeout().await?)
    }

    /// One owner's builds that are made of a snapshot, newest first.
    pub async fn snapshot_templates(&self, owner: Option<&str>) -> Result<Vec<Template>> {
        let records = sqlx::query_scalar(
            "SELECT record FROM templates WHERE snapshot_id IS NOT NULL AND COALESCE(owner, '') = $1
             ORDER BY created_at DESC, id DESC",
        )
        .bind(owner.unwrap_or_default())
        .fetch_all(&self.reads).with_timeout()
        .await?;
        parse_all(&records)
    }

    pub async fn delete_template(&self, id: &TemplateId) -> Result<()> {
        sqlx::query("DELETE FROM templates WHERE id = $1")
            .bind(id.as_str())
            .execute(&self.writes)
            .with_timeout()
            .await?;
        Ok(())
    }
}
