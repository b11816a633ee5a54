//! Setting budgets, and stopping what runs under one that is spent. The store refuses the starts.

use std::sync::Arc;

use derive_new::new;
use futures::future::join_all;
use sandgate_model::{
    Budget, EndReason, Phase, SandboxId, Standing, Start, check_text,
    lifecycle::{Event, Report},
};
use sandgate_store::Store;

use crate::{
    Error, Result,
    auth::{Caller, Keys},
    backends::Backends,
    lifecycle::Machines,
    now,
};

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Budgets {
    store: Store,
    keys: Arc<Keys>,
    backends: Arc<Backends>,
    machines: Arc<Machines>,
}

impl Budgets {
    /// A key that is not an admin's sees only the budgets of that key.
    pub async fn list(&self, caller: &Caller) -> Result<Vec<Standing>> {
        Ok(self.store.budgets(None, caller.scope(), now()).await?)
    }

    pub async fn get(&self, caller: &Caller, name: &str) -> Result<Standing> {
        let name = checked_name(name)?;
        let mut found = self.store.budgets(Some(&name), caller.scope(), now()).await?;
        found.pop().ok_or_else(|| Error::not_found("budget", name))
    }

    /// Replaces the budget of that name, if there is one.
    pub async fn put(&self, caller: &Caller, mut budget: Budget) -> Result<Standing> {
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

    pub async fn delete(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.require_admin()?;
        let name = checked_name(name)?;
        let deleted = self.store.delete_budget(&name).await?;
        deleted.then_some(()).ok_or_else(|| Error::not_found("budget", name))
    }

    pub(crate) async fn settle(self: Arc<Self>) -> Result<()> {
        Ok(self.store.settle_budgets(now()).await?)
    }

    pub(crate) async fn enforce(self: Arc<Self>) -> Result<()> {
        for spent in self.store.budgets_in_use(now()).await?.iter().filter(|it| it.is_spent()) {
            let detail = format!("{} is spent", spent.budget);
            let mut spenders = self.store.spenders(&spent.budget).await?;
            // A resume or restart is left to finish, since ending it could lose files.
            spenders
                .retain(|it| matches!(it.phase, Phase::Running | Phase::Starting(Start::Create)));
            let ended =
                Report::Ended { reason: EndReason::Budget, detail: Some(detail), at: now() };
            let reachable = spenders.iter().filter(|it| self.backends.of(it).is_ok());
            let ends = reachable.map(|it| {
                self.machines.apply_in_background(&it.id, Event::about(it, ended.clone()))
            });
            join_all(ends).await.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }
}

/// Names go into URLs, as ids do.
fn checked_name(name: &str) -> Result<String> {
    Ok(name.parse::<SandboxId>().map_err(|cause| Error::invalid("name", cause))?.to_string())
}
