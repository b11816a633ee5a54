//! Reading sandboxes' records, and applying events to them. None of this counts as use of a sandbox.

use std::{sync::Arc, time::Duration};

use backon::Retryable;
use derive_new::new;
use jiff::Timestamp;
use sandgate_model::{
    EndReason, Phase, Sandbox, SandboxId, check_text,
    lifecycle::{self, Effect, Event, Limits},
};
use sandgate_store::{Filter, Page, Store};
use tokio::time::timeout;

use super::{
    database_monitor::DatabaseMonitor,
    pending::{PendingStart, PendingStarts},
};
use crate::{Error, Result, auth::Caller, backends::Backends, links::Links, now, retry};

/// How often to look at a start that another replica is carrying out.
const POLL: Duration = Duration::from_millis(100);
/// How long the database may be silent before what this replica remembers is used in its place.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Records {
    store: Store,
    backends: Arc<Backends>,
    links: Arc<Links>,
    pending: Arc<PendingStarts>,
    database: Arc<DatabaseMonitor>,
    limits: Limits,
}

/// A record as it is stored, and what this replica must now do to its machine.
pub(super) type Change = (Sandbox, Option<Effect>);

impl Records {
    pub async fn get(&self, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        // Running sandboxes are served while the database is down.
        let linked = match self.links.get(id) {
            Some(entry) => {
                let remembered = || (!entry.retired.is_cancelled()).then(|| entry.sandbox.clone());
                self.load_promptly(id).await.or_else(remembered)
            }
            None => None,
        };
        let mut sandbox = match linked {
            Some(sandbox) => sandbox,
            None => self.load(id).await?,
        };
        caller.require_sees(&sandbox)?;
        if let Phase::Starting(_) = sandbox.phase {
            let progress = self.pending.get(id).map(|start| start.progress.borrow().clone());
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
                if let Some(start) = self.pending_start(caller, id)
                    && let Some(running) = start.outcome().await
                {
                    return Ok(running.clone());
                }
                match self.get(caller, id).await {
                    Ok(sandbox) if sandbox.state().is_pending() => tokio::time::sleep(POLL).await,
                    settled => return settled,
                }
            }
        };
        match timeout(patience.unwrap_or(Duration::MAX), settle).await {
            Ok(settled) => settled,
            Err(_) => self.get(caller, id).await,
        }
    }

    /// Waits for a start to finish, and gives the cause if the sandbox then does not run.
    pub async fn running(&self, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.settled(caller, id, None).await?;
        match sandbox.phase {
            Phase::Running => Ok(sandbox),
            Phase::Ended(EndReason::Budget) if sandbox.started_at.is_none() => {
                Err(Error::OverBudget(sandbox.detail.unwrap_or_default()))
            }
            _ => Err(Error::wrong_state(&sandbox)),
        }
    }

    pub(crate) async fn running_or_paused(
        &self,
        caller: &Caller,
        id: &SandboxId,
    ) -> Result<Sandbox> {
        let sandbox = self.settled(caller, id, None).await?;
        if sandbox.state().has_ended() { Err(Error::wrong_state(&sandbox)) } else { Ok(sandbox) }
    }

    /// Newest first.
    pub async fn list(&self, caller: &Caller, filter: Filter, page: &Page) -> Result<Vec<Sandbox>> {
        Ok(self.store.sandboxes(&scoped(caller, filter)?, page).await?)
    }

    pub async fn count(&self, caller: &Caller, filter: Filter) -> Result<u64> {
        Ok(self.store.count_sandboxes(&scoped(caller, filter)?).await?)
    }

    /// When a paused sandbox ends.
    pub fn paused_until(&self, sandbox: &Sandbox) -> Timestamp {
        sandbox.paused_until(self.limits.retention)
    }

    /// The sandbox's start, if this replica is carrying one out.
    pub(crate) fn pending_start(
        &self,
        caller: &Caller,
        id: &SandboxId,
    ) -> Option<Arc<PendingStart>> {
        self.pending.get(id).filter(|start| caller.sees(start.owner.as_deref()))
    }

    pub(crate) async fn load(&self, id: &SandboxId) -> Result<Sandbox> {
        self.store.sandbox(id).await?.ok_or_else(|| Error::not_found("sandbox", id))
    }

    /// `None` if the database fails or is slow to answer.
    pub(super) async fn load_promptly(&self, id: &SandboxId) -> Option<Sandbox> {
        if self.database.silent_for() > 2 * PATIENCE {
            return None;
        }
        timeout(PATIENCE, self.load(id)).await.ok()?.ok()
    }

    /// Applies an event to the locked record. If it does not apply, the record is returned as it is.
    pub(super) async fn apply(&self, id: &SandboxId, event: Event) -> Result<Change> {
        let (mut effect, mut had_ended) = (None, false);
        let change = |sandbox: &mut Sandbox| {
            had_ended = sandbox.state().has_ended();
            let Some(changed) = lifecycle::apply(sandbox, event, now(), self.limits) else {
                return;
            };
            (*sandbox, effect) = changed;
            // Without a lease, a gateway that can reach the machine takes over at once.
            if effect.take_if(|_| self.backends.of(sandbox).is_err()).is_some() {
                (sandbox.lease_until, sandbox.check_at) = (None, Some(now()));
            }
        };
        let stored = self.store.update_sandbox(id, change).await?;
        let sandbox = stored.ok_or_else(|| Error::not_found("sandbox", id))?;
        if sandbox.phase != Phase::Running {
            self.links.retire(id);
        }
        if let Some(reason) = sandbox.phase.end_reason().filter(|_| !had_ended) {
            tracing::info!(sandbox = %id, %reason, detail = sandbox.detail, "ended");
        }
        Ok((sandbox, effect))
    }

    /// For what has already happened to a machine. It outlasts a short outage of the database.
    pub(super) async fn apply_with_retries(&self, id: &SandboxId, event: Event) -> Result<Change> {
        let backoff = retry::delays(POLL, Duration::from_secs(15)).take(8);
        let apply = || self.apply(id, event.clone());
        apply.retry(backoff).when(|error| matches!(error, Error::Store(_))).await
    }

    /// As [`Self::apply_with_retries`], in one round trip if the record is still the `expected` one.
    pub(super) async fn apply_expecting(&self, expected: &Sandbox, event: Event) -> Result<Change> {
        if let Some(change) = lifecycle::apply(expected, event.clone(), now(), self.limits)
            && change.0.phase == Phase::Running
            && self.store.swap_sandbox(expected, &change.0).await.unwrap_or(false)
        {
            return Ok(change);
        }
        self.apply_with_retries(&expected.id, event).await
    }
}

fn scoped(caller: &Caller, filter: Filter) -> Result<Filter> {
    filter.tags.check()?;
    for (field, text) in
        [("key", &filter.owner), ("backend", &filter.backend), ("image", &filter.image)]
    {
        check_text(field, text.as_deref().unwrap_or_default())?;
    }
    Ok(Filter { owner: caller.scope().map(String::from).or(filter.owner), ..filter })
}
