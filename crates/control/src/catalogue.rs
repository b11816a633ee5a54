//! Named environments. What an admin registers every key sees; what another key registers is its own.

use sandgate_model::check_text;

use crate::{Caller, CatalogueEntry, Control, Environment, Error, Result, now};

const MAX_ENTRY_BYTES: usize = 64 << 10;

impl Control {
    /// Replaces the caller's entry of that name, if there is one.
    pub async fn register_environment(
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
        Ok(self.store.put_environment(caller.scope(), environment, now()).await?)
    }

    pub async fn environment(&self, caller: &Caller, name: &str) -> Result<CatalogueEntry> {
        let mut found = self.store.environments(caller.scope(), Some(checked_name(name)?)).await?;
        found.pop().ok_or_else(|| Error::not_found("environment", name))
    }

    /// Those by `author`, if given, that have any of `tags`, if there are any.
    pub async fn environments(
        &self,
        caller: &Caller,
        author: Option<&str>,
        tags: &[String],
    ) -> Result<Vec<CatalogueEntry>> {
        let tags = std::collections::HashSet::<&String>::from_iter(tags);
        let mut entries = self.store.environments(caller.scope(), None).await?;
        entries.retain(|CatalogueEntry { environment, .. }| {
            author.is_none_or(|author| author == environment.author)
                && (tags.is_empty() || environment.tags.iter().any(|tag| tags.contains(tag)))
        });
        Ok(entries)
    }

    pub async fn delete_environment(&self, caller: &Caller, name: &str) -> Result<()> {
        if self.store.delete_environment(caller.scope(), checked_name(name)?).await? {
            return Ok(());
        }
        // If the caller still sees it, it is a shared one.
        self.environment(caller, name).await.and(Err(Error::AdminOnly))
    }
}

fn checked_name(name: &str) -> Result<&str> {
    check_text("env_name", name)?;
    let name = Some(name.trim()).filter(|name| !name.is_empty());
    name.ok_or_else(|| Error::invalid("env_name", "must not be empty"))
}
