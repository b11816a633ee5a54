//! Templates' records. A snapshot does not expire for as long as a template names it.

use jiff::Timestamp;
use sandgate_model::{SnapshotId, Template};

use crate::{QueryTimeout, Result, Store, Transaction, parse_all, record};

/// How a write of a template went.
#[derive(PartialEq, Eq)]
pub enum Replaced {
    Yes,
    /// The stored record has changed or is gone.
    Outdated,
    SnapshotGone,
}

impl Store {
    /// False if the template's snapshot has been deleted.
    pub async fn insert_template(&self, template: &Template) -> Result<bool> {
        let mut transaction = self.begin().await?;
        if !transaction.keep_snapshot_of(template).await? {
            return Ok(false);
        }
        sqlx::query("INSERT INTO templates VALUES ($1, $2, $3, $4, $5, $6)")
            .bind(template.id.as_str())
            .bind(&template.owner)
            .bind(&template.name)
            .bind(template.created_at.as_millisecond())
            .bind(template.snapshot().map(SnapshotId::to_string))
            .bind(serde_json::to_string(template)?)
            .execute(&mut *transaction.inner)
            .with_timeout()
            .await?;
        transaction.commit().await.map(|()| true)
    }

    /// Replaces the template, if the stored record still equals `seen`.
    pub async fn replace_template(&self, seen: &Template, template: &Template) -> Result<Replaced> {
        let select = sqlx::query_scalar("SELECT record FROM templates WHERE id = $1");
        let stored: Option<String> =
            select.bind(seen.id.as_str()).fetch_optional(&self.writes).with_timeout().await?;
        let is_as_seen =
            |text: &String| serde_json::from_str(text).is_ok_and(|it: Template| it == *seen);
        let Some(stored) = stored.filter(is_as_seen) else { return Ok(Replaced::Outdated) };
        let mut transaction = self.begin().await?;
        if !transaction.keep_snapshot_of(template).await? {
            return Ok(Replaced::SnapshotGone);
        }
        let replaced = sqlx::query(
            "UPDATE templates SET snapshot_id = $3, record = $4 WHERE id = $1 AND record = $2",
        )
        .bind(seen.id.as_str())
        .bind(&stored)
        .bind(template.snapshot().map(SnapshotId::to_string))
        .bind(record::rewrite(&stored, seen, template)?)
        .execute(&mut *transaction.inner)
        .with_timeout()
        .await?;
        if replaced.rows_affected() == 0 {
            return Ok(Replaced::Outdated);
        }
        transaction.commit().await.map(|()| Replaced::Yes)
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

    /// One owner's builds or everybody's, newest first.
    pub async fn all_templates(&self, owner: Option<&str>) -> Result<Vec<Template>> {
        let records = sqlx::query_scalar(
            "SELECT record FROM templates WHERE $1 IS NULL OR owner = $1 ORDER BY created_at DESC, id DESC",
        );
        parse_all(&records.bind(owner).fetch_all(&self.reads).with_timeout().await?)
    }

    /// If no other template names its snapshot, that expires at `expiry`, or with `None` is marked as
    /// deleted. Returns whether it was so released.
    pub async fn delete_template(
        &self,
        template: &Template,
        expiry: Option<Timestamp>,
    ) -> Result<bool> {
        let mut transaction = self.begin().await?;
        // This locks the snapshot's row, so that no other template comes or goes meanwhile.
        transaction.keep_snapshot_of(template).await?;
        let delete = sqlx::query("DELETE FROM templates WHERE id = $1").bind(template.id.as_str());
        delete.execute(&mut *transaction.inner).with_timeout().await?;
        let release = sqlx::query(
            "UPDATE snapshots SET expires_at = $2, deleted = $3 WHERE id = $1 AND deleted = 0
               AND NOT EXISTS (SELECT 1 FROM templates WHERE snapshot_id = $1)",
        )
        .bind(template.snapshot().map(SnapshotId::to_string))
        .bind(expiry.map(Timestamp::as_millisecond))
        .bind(i64::from(expiry.is_none()));
        let released = release.execute(&mut *transaction.inner).with_timeout().await?;
        transaction.commit().await.map(|()| released.rows_affected() > 0)
    }
}

impl Transaction<'_> {
    /// False if the template has a snapshot, and that has been deleted.
    async fn keep_snapshot_of(&mut self, template: &Template) -> Result<bool> {
        let Some(id) = template.snapshot() else { return Ok(true) };
        let keep =
            sqlx::query("UPDATE snapshots SET expires_at = NULL WHERE id = $1 AND deleted = 0");
        Ok(keep.bind(id.as_str()).execute(&mut *self.inner).with_timeout().await?.rows_affected()
            == 1)
    }
}
