//! One link to each running sandbox that this replica serves, dialled again when it breaks.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::RwLock;
use sandgate_backends::{BackendError, Health, Machine};
use sandgate_link::{Link, calls::FoundAccount};
use sandgate_model::{EndReason, Sandbox, SandboxId, State};
use sandgate_store::Series;
use tokio::{
    sync::{Mutex, OnceCell},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::{Control, Error, Result, Site, now, retry, site::machine_of};

const DIAL_TIMEOUT: Duration = Duration::from_secs(20);

/// A sandbox that was running when this replica last looked.
pub(crate) struct Live {
    pub(crate) sandbox: Sandbox,
    pub(crate) series: Arc<Series>,
    pub(crate) login_account: OnceCell<FoundAccount>,
    site: Arc<Site>,
    link: Mutex<Option<Link>>,
    /// Fires when the sandbox is known to have stopped running. A frozen agent would never say so.
    pub(crate) retired: CancellationToken,
}

#[derive(Default)]
pub(crate) struct Links(RwLock<HashMap<SandboxId, Arc<Live>>>);

impl Links {
    pub(crate) fn get(&self, id: &SandboxId) -> Option<Arc<Live>> {
        self.0.read().get(id).cloned()
    }

    pub(crate) fn ids(&self) -> Vec<SandboxId> {
        self.0.read().keys().cloned().collect()
    }

    /// An entry for the same stretch of running is kept, so that racing callers share one link.
    pub(crate) fn insert(
        &self,
        sandbox: Sandbox,
        site: Arc<Site>,
        link: Option<Link>,
    ) -> Arc<Live> {
        let mut all = self.0.write();
        if let Some(known) = all.get(&sandbox.id) {
            if known.sandbox.state_since >= sandbox.state_since {
                return known.clone();
            }
            known.retired.cancel();
        }
        let series = Arc::new(Series::from(&sandbox));
        let live = Live {
            sandbox,
            series,
            login_account: OnceCell::new(),
            site,
            link: link.into(),
            retired: Default::default(),
        };
        all.entry(live.sandbox.id.clone()).insert_entry(Arc::new(live)).get().clone()
    }

    pub(crate) fn retire(&self, id: &SandboxId) {
        if let Some(live) = self.0.write().remove(id) {
            live.retired.cancel();
        }
    }

    /// Retires the entry, and keeps its link if that is at hand.
    pub(crate) fn take_link(&self, id: &SandboxId) -> Option<Link> {
        let link = self.get(id)?.link.try_lock().ok().and_then(|mut link| link.take());
        self.retire(id);
        link
    }

    /// Those whose link broke while nobody was using it. Each is returned once.
    pub(crate) fn take_broken(&self) -> Vec<Arc<Live>> {
        let take_if_closed = |live: &&Arc<Live>| {
            let link = live.link.try_lock();
            link.is_ok_and(|mut link| link.take_if(|link| link.is_closed()).is_some())
        };
        self.0.read().values().filter(take_if_closed).cloned().collect()
    }
}

pub(crate) async fn dial(
    site: &Site,
    machine: &Machine,
) -> std::result::Result<Link, BackendError> {
    let open = async {
        Link::open(site.backend.connect(machine).await?).await.map_err(BackendError::retryable)
    };
    let silent = |_| BackendError::undetermined("the sandbox's agent did not answer");
    timeout(DIAL_TIMEOUT, open).await.map_err(silent)?
}

impl Control {
    /// The entry for a sandbox whose row was just read.
    pub(crate) fn live(&self, sandbox: Sandbox) -> Result<Arc<Live>> {
        if sandbox.state != State::Running {
            return Err(Error::wrong_state(&sandbox));
        }
        let site = self.site_of(&sandbox)?.clone();
        Ok(self.links.insert(sandbox, site, None))
    }

    /// A working link. Waits out an outage, but not a sandbox that no longer runs.
    pub(crate) async fn link(self: &Arc<Self>, live: &Live) -> Result<Link> {
        let mut cause = "its link is down".to_owned();
        let repair = async {
            let mut link = live.link.lock().await;
            let mut delays = retry::delays(Duration::from_millis(20), Duration::from_secs(1));
            loop {
                if let Some(open) = link.as_ref().filter(|link| !link.is_closed()) {
                    return Ok(open.clone());
                }
                self.check_row(live).await?;
                match dial(&live.site, &machine_of(&live.sandbox)).await {
                    Ok(dialled) => *link = Some(dialled),
                    Err(error) => {
                        cause = error.message;
                        self.check_machine(live).await?;
                        tokio::time::sleep(delays.next().unwrap_or_default()).await;
                    }
                }
            }
        };
        let repaired = timeout(self.settings.outage_timeout_s.0, repair).await;
        repaired.unwrap_or(Err(Error::Unreachable(cause)))
    }

    /// A link to a running sandbox if one can be had at the first try, for what is not worth a wait.
    pub(crate) async fn link_once(&self, id: &SandboxId) -> Option<Link> {
        if let Some(live) = self.links.get(id) {
            return live.link.lock().await.clone();
        }
        let sandbox = self.load(id).await.ok().filter(|sandbox| sandbox.state == State::Running)?;
        dial(self.site_of(&sandbox).ok()?, &machine_of(&sandbox)).await.ok()
    }

    /// Fails if another replica has paused or ended the sandbox.
    async fn check_row(&self, live: &Live) -> Result<()> {
        match self.load_promptly(&live.sandbox.id).await {
            Some(sandbox) if sandbox.state != State::Running => {
                self.links.retire(&sandbox.id);
                Err(Error::wrong_state(&sandbox))
            }
            _ => Ok(()),
        }
    }

    /// Fails, and records why, if the backend says for certain that the machine does not run.
    pub(crate) async fn check_machine(self: &Arc<Self>, live: &Live) -> Result<()> {
        let id = &live.sandbox.id;
        let exclusive = self.machine_locks.lock(id.clone()).await;
        let seen = self.load_promptly(id).await.unwrap_or_else(|| live.sandbox.clone());
        if seen.state != State::Running {
            self.links.retire(id);
            return Err(Error::wrong_state(&seen));
        }
        let (reason, detail, at) = match live.site.backend.inspect(&machine_of(&seen)).await {
            Ok(Health::Ended { reason, detail, at }) => (reason, detail, at),
            Ok(Health::Gone) => (EndReason::BackendLost, "its machine is gone".to_owned(), None),
            Ok(Health::Paused) => return still_runs(&self.record_pause(&seen, None).await?),
            Ok(Health::Starting | Health::Running) | Err(_) => return Ok(()),
        };
        drop(exclusive);
        still_runs(&self.end(&seen, reason, Some(detail), at.unwrap_or_else(now)).await?)
    }
}

/// What the backend said may be about a stretch of running before the one that is on record by now.
fn still_runs(stored: &Sandbox) -> Result<()> {
    (stored.state == State::Running).then_some(()).ok_or_else(|| Error::wrong_state(stored))
}
