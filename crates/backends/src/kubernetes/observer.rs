//! What the cluster holds for each sandbox, from one watch for each kind of object.
//!
//! The watch's copy may lag, so it only says when to look: whatever is acted on is read afresh.

use std::{
    collections::HashMap,
    fmt::Debug,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::StreamExt;
use k8s_openapi::{NamespaceResourceScope, api::core::v1::Pod};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::ListParams,
    runtime::{
        WatchStreamExt,
        reflector::{self, ObjectRef, Store},
        watcher::{self, Event},
    },
};
use parking_lot::Mutex;
use sandgate_model::SandboxId;
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    client, config,
    identity::{Identity, SANDBOX_LABEL, sandbox_of},
    sandbox::Sandbox,
    seen::Seen,
};
use crate::{Health, error::Result};

/// A watch can stall without an error, so one who has heard nothing for this long reads for itself.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Observer {
    identity: Identity,
    pods: Mirror<Pod>,
    sandboxes: Option<Mirror<Sandbox>>,
    waiters: Arc<Waiters>,
}

impl Observer {
    pub(super) fn start(client: &Client, identity: &Identity, resource: config::Resource) -> Self {
        let waiters = Arc::default();
        let selector = identity.selector(SANDBOX_LABEL);
        Self {
            identity: identity.clone(),
            pods: Mirror::start(client, &selector, &waiters),
            sandboxes: (resource == config::Resource::Sandbox)
                .then(|| Mirror::start(client, &selector, &waiters)),
            waiters,
        }
    }

    pub(super) async fn list(&self) -> Result<Vec<SandboxId>> {
        let ours = ListParams::default().labels(&self.identity.selector(SANDBOX_LABEL));
        match &self.sandboxes {
            Some(sandboxes) => sandboxes.list(&ours).await,
            None => self.pods.list(&ours).await,
        }
    }

    /// Good news comes from the watch. Anything else is asked of the API server.
    pub(super) async fn look(&self, id: &SandboxId) -> Result<Seen> {
        match self.recall(id) {
            Some(seen) if seen.health() == Health::Running => Ok(seen),
            _ => self.read(id).await,
        }
    }

    /// The watch's copy, unless the watch is broken.
    pub(super) fn recall(&self, id: &SandboxId) -> Option<Seen> {
        let name = self.identity.name(id);
        let Some(sandboxes) = &self.sandboxes else {
            return Some(Seen { sandbox: None, pod: self.pods.recall(&name)? });
        };
        let Some(sandbox) = sandboxes.recall(&name)? else { return Some(Seen::default()) };
        let pod = self.pods.recall(&sandbox.pod_name())?.filter(|pod| sandbox.controls(pod));
        Some(Seen { sandbox: Some(sandbox), pod })
    }

    /// The API server's answer of this moment. Somebody else's object of the same name is absent.
    pub(super) async fn read(&self, id: &SandboxId) -> Result<Seen> {
        let name = self.identity.name(id);
        let Some(sandboxes) = &self.sandboxes else {
            let pod = self.pods.read(&name).await?.filter(|pod| self.identity.owns(&**pod));
            return Ok(Seen { sandbox: None, pod });
        };
        let sandbox = sandboxes.read(&name).await?.filter(|it| self.identity.owns(&**it));
        let Some(sandbox) = sandbox else { return Ok(Seen::default()) };
        let pod = self.pods.read(&sandbox.pod_name()).await?.filter(|pod| sandbox.controls(pod));
        Ok(Seen { sandbox: Some(sandbox), pod })
    }

    /// Waits, through outages, until `verdict` has one that a fresh read bears out.
    /// Meanwhile `report` hears what there is to see, or why nothing can be seen.
    pub(super) async fn until<T>(
        &self,
        id: &SandboxId,
        verdict: impl Fn(&Seen) -> Option<T>,
        report: impl Fn(String),
    ) -> T {
        let mut waiter = self.waiters.join(id);
        let mut silent = false;
        loop {
            let seen = match self.recall(id) {
                Some(seen) if !silent && verdict(&seen).is_none() => Ok(seen),
                _ => self.read(id).await,
            };
            match seen {
                Ok(seen) => match verdict(&seen) {
                    Some(verdict) => return verdict,
                    None => {
                        report(seen.summary());
                        silent = timeout(LONGEST_SILENCE, waiter.changes.changed()).await.is_err();
                    }
                },
                Err(error) => {
                    report(error.message);
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }
}

/// A copy of this backend's objects of one kind.
struct Mirror<K: Resource<DynamicType = ()> + 'static> {
    api: Api<K>,
    store: Store<K>,
    in_step: Arc<AtomicBool>,
    _watch: AbortOnDropHandle<()>,
}

impl<K> Mirror<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    K: Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    fn start(client: &Client, selector: &str, waiters: &Arc<Waiters>) -> Self {
        let api = Api::<K>::default_namespaced(client.clone());
        let (store, mut writer) = reflector::store();
        let in_step = Arc::new(AtomicBool::new(false));
        let config = watcher::Config::default().labels(selector);
        let (watched, flag, waiters) = (api.clone(), in_step.clone(), waiters.clone());
        let watch = tokio::spawn(async move {
            // After an error it starts over with a list, since a resumed watch gives no sign of life.
            loop {
                let mut events = watcher::watcher(watched.clone(), config.clone())
                    .modify(|object| object.meta_mut().managed_fields = None)
                    .boxed();
                while let Some(event) = events.next().await {
                    let event = match event {
                        Ok(event) => event,
                        Err(error) => {
                            if flag.swap(false, Ordering::SeqCst) {
                                tracing::warn!(kind = %K::kind(&()), %error, "the watch broke");
                            }
                            break;
                        }
                    };
                    writer.apply_watcher_event(&event);
                    match event {
                        Event::Apply(object) | Event::Delete(object) => waiters.wake(&object),
                        Event::Init | Event::InitApply(_) => {}
                        Event::InitDone => {
                            flag.store(true, Ordering::SeqCst);
                            waiters.wake_all();
                        }
                    }
                }
                waiters.wake_all();
                sleep(RETRY_PAUSE).await;
            }
        });
        Self { api, store, in_step, _watch: AbortOnDropHandle::new(watch) }
    }

    fn store(&self) -> Option<&Store<K>> {
        self.in_step.load(Ordering::SeqCst).then_some(&self.store)
    }

    fn recall(&self, name: &str) -> Option<Option<Arc<K>>> {
        Some(self.store()?.get(&ObjectRef::new(name).within(self.api.namespace()?)))
    }

    async fn read(&self, name: &str) -> Result<Option<Arc<K>>> {
        Ok(client::found(self.api.get(name).await)?.map(Arc::new))
    }

    async fn list(&self, ours: &ListParams) -> Result<Vec<SandboxId>> {
        if let Some(store) = self.store() {
            return Ok(store.state().iter().filter_map(|object| sandbox_of(&**object)).collect());
        }
        let objects = self.api.list(ours).await.map_err(client::refusal)?;
        Ok(objects.iter().filter_map(sandbox_of).collect())
    }
}

/// Those who wait for news of a sandbox, so that a change wakes only whom it concerns.
#[derive(Default)]
struct Waiters(Mutex<HashMap<SandboxId, watch::Sender<()>>>);

struct Waiter<'a> {
    all: &'a Waiters,
    id: &'a SandboxId,
    changes: watch::Receiver<()>,
}

impl Waiters {
    fn join<'a>(&'a self, id: &'a SandboxId) -> Waiter<'a> {
        Waiter { all: self, id, changes: self.0.lock().entry(id.clone()).or_default().subscribe() }
    }

    fn wake(&self, object: &impl ResourceExt) {
        let waiters = self.0.lock();
        if let Some(sender) = sandbox_of(object).and_then(|id| waiters.get(&id)) {
            sender.send_replace(());
        }
    }

    fn wake_all(&self) {
        self.0.lock().values().for_each(|sender| sender.send_replace(()));
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut waiters = self.all.0.lock();
        if waiters.get(self.id).is_some_and(|sender| sender.receiver_count() == 1) {
            waiters.remove(self.id);
        }
    }
}
