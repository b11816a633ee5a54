//! Tracks each sandbox's objects in the cluster, with one watch for each kind of object.
//!
//! The watch cache may be out of date, so it mainly tells when something has changed. Before the
//! gateway acts on a change, it reads the objects from the API server.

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
    observation::PodObservation,
    sandbox::Sandbox,
};
use crate::{Health, error::Result};

/// A watch can stall without an error. A waiter that gets no event for this long reads from the API
/// server instead.
const WATCH_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_millis(500);

pub(super) struct Observer {
    identity: Identity,
    pods: WatchCache<Pod>,
    sandboxes: Option<WatchCache<Sandbox>>,
    waiters: Arc<Waiters>,
}

impl Observer {
    pub(super) fn start(client: &Client, identity: &Identity, resource: config::Resource) -> Self {
        let waiters = Arc::default();
        let selector = identity.selector(SANDBOX_LABEL);
        Self {
            identity: identity.clone(),
            pods: WatchCache::start(client, &selector, &waiters),
            sandboxes: (resource == config::Resource::Sandbox)
                .then(|| WatchCache::start(client, &selector, &waiters)),
            waiters,
        }
    }

    pub(super) async fn list(&self) -> Result<Vec<SandboxId>> {
        let params = ListParams::default().labels(&self.identity.selector(SANDBOX_LABEL));
        match &self.sandboxes {
            Some(sandboxes) => sandboxes.list(&params).await,
            None => self.pods.list(&params).await,
        }
    }

    /// Uses the watch cache if it shows that the sandbox is running. Otherwise reads from the API
    /// server.
    pub(super) async fn observe(&self, id: &SandboxId) -> Result<PodObservation> {
        match self.cached(id) {
            Some(observation) if observation.health() == Health::Running => Ok(observation),
            _ => self.read(id).await,
        }
    }

    /// Reads from the watch cache. Returns `None` while the watch is broken.
    pub(super) fn cached(&self, id: &SandboxId) -> Option<PodObservation> {
        let name = self.identity.name(id);
        let Some(sandboxes) = &self.sandboxes else {
            return Some(PodObservation { sandbox: None, pod: self.pods.cached(&name)? });
        };
        let Some(sandbox) = sandboxes.cached(&name)? else {
            return Some(PodObservation::default());
        };
        let pod = self.pods.cached(&sandbox.pod_name())?.filter(|pod| sandbox.controls(pod));
        Some(PodObservation { sandbox: Some(sandbox), pod })
    }

    /// Reads from the API server. An object that has the right name but does not belong to this
    /// backend counts as absent.
    pub(super) async fn read(&self, id: &SandboxId) -> Result<PodObservation> {
        let name = self.identity.name(id);
        let Some(sandboxes) = &self.sandboxes else {
            let pod = self.pods.read(&name).await?.filter(|pod| self.identity.owns(&**pod));
            return Ok(PodObservation { sandbox: None, pod });
        };
        let sandbox = sandboxes.read(&name).await?.filter(|it| self.identity.owns(&**it));
        let Some(sandbox) = sandbox else { return Ok(PodObservation::default()) };
        let pod = self.pods.read(&sandbox.pod_name()).await?.filter(|pod| sandbox.controls(pod));
        Ok(PodObservation { sandbox: Some(sandbox), pod })
    }

    /// Waits until `check` returns a value for objects freshly read from the API server, retrying
    /// through outages. In the meantime, `report` is called with the current state or the latest
    /// error.
    pub(super) async fn wait_until<T>(
        &self,
        id: &SandboxId,
        check: impl Fn(&PodObservation) -> Option<T>,
        report: impl Fn(String),
    ) -> T {
        let mut waiter = self.waiters.join(id);
        let mut timed_out = false;
        loop {
            let observation = match self.cached(id) {
                Some(observation) if !timed_out && check(&observation).is_none() => Ok(observation),
                _ => self.read(id).await,
            };
            match observation {
                Ok(observation) => match check(&observation) {
                    Some(value) => return value,
                    None => {
                        report(observation.summary());
                        timed_out =
                            timeout(WATCH_IDLE_TIMEOUT, waiter.changes.changed()).await.is_err();
                    }
                },
                Err(error) => {
                    report(error.message);
                    sleep(RETRY_DELAY).await;
                }
            }
        }
    }
}

/// A cache of this backend's objects of one kind, kept up to date by a watch.
struct WatchCache<K: Resource<DynamicType = ()> + 'static> {
    api: Api<K>,
    store: Store<K>,
    is_synced: Arc<AtomicBool>,
    _watch: AbortOnDropHandle<()>,
}

impl<K> WatchCache<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    K: Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    fn start(client: &Client, selector: &str, waiters: &Arc<Waiters>) -> Self {
        let api = Api::<K>::default_namespaced(client.clone());
        let (store, mut writer) = reflector::store();
        let is_synced = Arc::new(AtomicBool::new(false));
        let config = watcher::Config::default().labels(selector);
        let (watched, flag, waiters) = (api.clone(), is_synced.clone(), waiters.clone());
        let watch = tokio::spawn(async move {
            // After an error, start again with a full list, because a resumed watch sends no event
            // to show that it works.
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
                sleep(RETRY_DELAY).await;
            }
        });
        Self { api, store, is_synced, _watch: AbortOnDropHandle::new(watch) }
    }

    fn store(&self) -> Option<&Store<K>> {
        self.is_synced.load(Ordering::SeqCst).then_some(&self.store)
    }

    fn cached(&self, name: &str) -> Option<Option<Arc<K>>> {
        Some(self.store()?.get(&ObjectRef::new(name).within(self.api.namespace()?)))
    }

    async fn read(&self, name: &str) -> Result<Option<Arc<K>>> {
        Ok(client::if_found(self.api.get(name).await)?.map(Arc::new))
    }

    async fn list(&self, params: &ListParams) -> Result<Vec<SandboxId>> {
        if let Some(store) = self.store() {
            return Ok(store.state().iter().filter_map(|object| sandbox_of(&**object)).collect());
        }
        let objects = self.api.list(params).await.map_err(client::classify_error)?;
        Ok(objects.iter().filter_map(sandbox_of).collect())
    }
}

/// The tasks that are waiting for changes, grouped by sandbox so that a change wakes only the tasks
/// that it affects.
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
