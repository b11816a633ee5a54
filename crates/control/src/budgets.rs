//! Setting budgets, and stopping what runs under one that is spent. The store refuses the starts.

use std::sync::Arc;

use futures::future::join_all;
use sandgate_model::{Budget, EndReason, Sandbox, SandboxId, Standing, State, check_text};

use crate::{Caller, Control, Error, Result, now};

impl Control {
    /// A key that is no admin's sees the budgets of that key.
    pub async fn budgets(&self, caller: &Caller) -> Result<Vec<Standing>> {
        Ok(self.store.budgets(None, caller.scope(), now()).await?)
    }

    pub async fn budget(&self, caller: &Caller, name: &str) -> Result<Standing> {
        let name = checked_name(name)?;
        let mut found = self.store.budgets(Some(&name), caller.scope(), now()).await?;
        found.pop().ok_or_else(|| Error::not_found("budget", name))
    }

    /// Replaces the budget of that name, if there is one.
    pub async fn put_budget(&self, caller: &Caller, mut budget: Budget) -> Result<Standing> {
        caller.require_admin()?;
        budget.name = checked_name(&budget.name)?;
        let Budget { key, user, experiment, .. } = &mut budget;
        for (field, text) in [("key", key), ("user", user), ("experiment", experiment)] {
            let Some(text) = text else { continue };
            check_text(field, text)?;
            if text.trim().is_empty() {
                return Err(Error::invalid(field, "must not be empty; leave it out to cover all"));
            }
            *text = text.trim().to_owned();
        }
        // A mistyped name would leave the real key without a limit.
        if let Some(key) = &budget.key
            && self.keys.named(Some(key)).is_none()
            && self.store.keys().await?.iter().all(|known| known.name != *key)
        {
            return Err(Error::invalid(
                "key",
                "no key has this name; give the name, not the key itself",
            ));
        }
        Ok(self.store.put_budget(&budget, now()).await?)
    }

    pub async fn delete_budget(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.require_admin()?;
        let name = checked_name(name)?;
        let deleted = self.store.delete_budget(&name).await?;
        deleted.then_some(()).ok_or_else(|| Error::not_found("budget", name))
    }

    pub(crate) async fn enforce_budgets(self: Arc<Self>) -> Result<()> {
        for spent in self.store.budgets_in_use(now()).await?.iter().filter(|it| it.is_spent()) {
            let detail = format!("{} is spent", spent.budget);
            let mut spenders = self.store.spenders(&spent.budget).await?;
            spenders.retain(|sandbox| self.site_of(sandbox).is_ok());
            // One may have been paused since, or be on its way back from a pause.
            let running =
                |sandbox: &Sandbox| sandbox.state == State::Running || sandbox.started_at.is_none();
            let ends = spenders
                .iter()
                .map(|it| self.end_soon(&it.id, EndReason::Budget, &detail, running));
            join_all(ends).await.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }
}

/// Names go into URLs, as ids do.
fn checked_name(name: &str) -> Result<String> {
    Ok(name.parse::<SandboxId>().map_err(|cause| Error::invalid("name", cause))?.to_string())
}
