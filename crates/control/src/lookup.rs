//! Reading and changing sandboxes' records. None of this counts as use of a sandbox.

use std::time::Duration;

use backon::Retryable;
use sandgate_model::{EndReason, Sandbox, SandboxId, State};

use crate::{Caller, Control, Error, Filter, Page, Result, retry};

/// How often to look at a start that another replica is carrying out.
const POLL: Duration = Duration::from_millis(100);

impl Control {
    pub async fn get(&self, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        // Running sandboxes are served while the database is away.
        let linked = match self.links.get(id) {
            Some(live) => {
                let remembered = || (!live.retired.is_cancelled()).then(|| live.sandbox.clone());
                self.load_promptly(id).await.or_else(remembered)
            }
            None => None,
        };
        let mut sandbox = match linked {
            Some(sandbox) => sandbox,
            None => self.load(id).await?,
        };
        check_owner(caller, &sandbox)?;
        if sandbox.state == State::Starting {
            let progress = self.starts.lock().get(id).map(|start| start.progress.borrow().clone());
            sandbox.detail = progress.filter(|progress| !progress.is_empty());
        }
        Ok(sandbox)
    }

    /// Waits until the sandbox is no longer queued or starting, or for `patience` at most.
    pub async fn settled(
        &self,
        caller: &Caller,
        id: &SandboxId,
        patience: Option<Duration>,
    ) -> Result<Sandbox> {
        let settle = async {
            loop {
                let here = self.starts.lock().get(id).cloned();
                if let Some(start) = here.filter(|start| caller.sees(start.owner.as_deref()))
                    && let Some(running) = start.outcome().await
                {
                    return Ok(running.clone());
                }
                match self.get(caller, id).await {
                    Ok(sandbox) if sandbox.state.is_pending() => tokio::time::sleep(POLL).await,
                    settled => return settled,
                }
            }
        };
        match tokio::time::timeout(patience.unwrap_or(Duration::MAX), settle).await {
            Ok(settled) => settled,
            Err(_) => self.get(caller, id).await,
        }
    }

    /// Waits out a start, and gives the cause if the sandbox then does not run.
    pub async fn running(&self, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.settled(caller, id, None).await?;
        match (sandbox.state, sandbox.end_reason, sandbox.started_at) {
            (State::Running, ..) => Ok(sandbox),
            (_, Some(EndReason::Budget), None) => {
                Err(Error::OverBudget(sandbox.detail.unwrap_or_default()))
            }
            _ => Err(Error::wrong_state(&sandbox)),
        }
    }

    /// Newest first.
    pub async fn list(&self, caller: &Caller, filter: Filter, page: &Page) -> Result<Vec<Sandbox>> {
        Ok(self.store.sandboxes(&scoped(caller, filter)?, page).await?)
    }

    pub async fn count(&self, caller: &Caller, filter: Filter) -> Result<u64> {
        Ok(self.store.count_sandboxes(&scoped(caller, filter)?).await?)
    }

    pub(crate) async fn load(&self, id: &SandboxId) -> Result<Sandbox> {
        self.store.sandbox(id).await?.ok_or_else(|| Error::not_found("sandbox", id))
    }

    pub(crate) async fn update(
        &self,
        id: &SandboxId,
        change: impl FnOnce(&mut Sandbox),
    ) -> Result<Sandbox> {
        let updated = self.store.update_sandbox(id, change).await?;
        updated.ok_or_else(|| Error::not_found("sandbox", id))
    }

    /// For what has already happened to a machine: rides out a short absence of the database.
    pub(crate) async fn update_persistently(
        &self,
        id: &SandboxId,
        change: impl Fn(&mut Sandbox),
    ) -> Result<Sandbox> {
        let backoff = retry::delays(POLL, Duration::from_secs(15)).take(8);
        let update = || self.update(id, &change);
        update.retry(backoff).when(|error| matches!(error, Error::Store(_))).await
    }
}

pub(crate) fn check_owner(caller: &Caller, sandbox: &Sandbox) -> Result<()> {
    let visible = caller.sees(sandbox.owner.as_deref()).then_some(());
    visible.ok_or_else(|| Error::not_found("sandbox", &sandbox.id))
}

fn scoped(caller: &Caller, filter: Filter) -> Result<Filter> {
    filter.tags.check()?;
    for (field, text) in
        [("key", &filter.owner), ("backend", &filter.backend), ("image", &filter.image)]
    {
        sandgate_model::check_text(field, text.as_deref().unwrap_or_default())?;
    }
    Ok(Filter { owner: caller.scope().map(String::from).or(filter.owner), ..filter })
}
