//! EnvHub's named environments. An admin's entries are visible to every key, and other entries only
//! to their owner.

use jiff::Timestamp;
use sandgate_control::{Caller, Error, Result};
use sandgate_model::check_text;
use sandgate_store::{CatalogueEntry, Environment, Store};

const MAX_ENTRY_BYTES: usize = 64 << 10;

pub(super) struct Catalogue<'a>(pub &'a Store);

impl Catalogue<'_> {
    /// Replaces the caller's entry of that name, if there is one.
    pub(super) async fn register(
        &self,
        caller: &Caller,
        environment: Environment,
    ) -> Result<CatalogueEntry> {
        let name = checked_name(&environment.name)?.to_owned();
        if environment.image.trim().is_empty() {
            return Err(Error::invalid("image", "must not be empty"));
        }
        if serde_json::to_vec(&environment).is_ok_and(|json| json.len() > MAX_ENTRY_BYTES) {
            return Err(Error::invalid("environment", format!("above {MAX_ENTRY_BYTES} bytes")));
        }
        let environment = Environment { name, ..environment };
        Ok(self.0.put_environment(caller.scope(), environment, Timestamp::now()).await?)
    }

    pub(super) async fn get(&self, caller: &Caller, name: &str) -> Result<CatalogueEntry> {
        let mut found = self.0.environments(caller.scope(), Some(checked_name(name)?)).await?;
        found.pop().ok_or_else(|| Error::not_found("environment", name))
    }

    /// Lists entries, optionally only those by `author` and those with at least one of `tags`.
    pub(super) async fn list(
        &self,
        caller: &Caller,
        author: Option<&str>,
        tags: &[String],
    ) -> Result<Vec<CatalogueEntry>> {
        let tags = std::collections::HashSet::<&String>::from_iter(tags);
        let mut entries = self.0.environments(caller.scope(), None).await?;
        entries.retain(|CatalogueEntry { environment, .. }| {
            author.is_none_or(|author| author == environment.author)
                && (tags.is_empty() || environment.tags.iter().any(|tag| tags.contains(tag)))
        });
        Ok(entries)
    }

    pub(super) async fn delete(&self, caller: &Caller, name: &str) -> Result<()> {
        if self.0.delete_environment(caller.scope(), checked_name(name)?).await? {
            return Ok(());
        }
        // An entry that the caller can see but not delete is a shared one.
        self.get(caller, name).await.and(Err(Error::AdminOnly))
    }
}

fn checked_name(name: &str) -> Result<&str> {
    check_text("env_name", name)?;
    let name = Some(name.trim()).filter(|name| !name.is_empty());
    name.ok_or_else(|| Error::invalid("env_name", "must not be empty"))
}
