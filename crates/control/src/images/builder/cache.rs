//! The build cache. A step's key is a hash of its actions and of the keys of its inputs, so all keys are
//! known before any step runs.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use derive_new::new;
use sandgate_dockerfile::Files;
use sandgate_model::{ByteSize, SnapshotId, lifecycle::LEASE};
use sandgate_store::{CacheEntry, CachedStep, Store};
use tokio::time::sleep;

use super::{
    job::Job,
    log::{LineKind, Log},
};
use crate::{Result, backends::Backends, digest::digest, now, retry, settings::BuildSettings};

/// The least that a step counts for, which bounds the number of steps.
const MIN_STEP_SIZE: ByteSize = ByteSize::mib(2);

#[derive(new)]
pub(crate) struct BuildCache {
    store: Store,
    backends: Arc<Backends>,
    settings: Arc<BuildSettings>,
}

/// One build's hold on its steps: it keeps them from being evicted, and keeps its claims alive.
#[derive(Clone)]
pub(super) struct Hold {
    store: Store,
    owner: Option<String>,
    holder: String,
    /// By the step's index.
    keys: Arc<[String]>,
}

impl BuildCache {
    /// With `is_shared`, the result is pushed to the storage registry, so it serves every backend and node.
    pub(super) fn hold(&self, job: &Job, is_shared: bool) -> Hold {
        let mut contents: Vec<[u8; 16]> = Vec::new();
        for (index, step) in job.steps.iter().enumerate() {
            let inputs = Vec::from_iter(job.inputs(index).map(|files| match files {
                Files::Empty => [0; 16],
                Files::Image(name) => digest(&job.bases[name].id),
                Files::Step(earlier) => contents[*earlier],
            }));
            contents.push(digest(&(inputs, step.work.as_ref().map(|work| &work.actions))));
        }
        // What is made from a template's snapshot inherits its size.
        let size = (!job.sandbox.build.is_for_dockerfile)
            .then_some((job.sandbox.cpus, job.sandbox.memory));
        let place = (&job.backend.name, self.backends.node_for(&job.backend));
        let key = |(index, content)| {
            let place = (!is_shared || index + 1 < contents.len()).then_some(&place);
            hex::encode(digest(&(
                &self.backends.deployment.id,
                job.caller.key(),
                place,
                size,
                content,
            )))
        };
        Hold {
            store: self.store.clone(),
            owner: job.caller.key().map(String::from),
            holder: SnapshotId::random().to_string(),
            keys: contents.iter().enumerate().map(key).collect(),
        }
    }

    /// Evicts each key's least recently used steps until the rest fit, and those unused for too long.
    pub(crate) async fn trim(self: Arc<Self>) -> Result<()> {
        let (mut entries, oldest) = (
            self.store.cache_entries(None, now()).await?,
            now() - self.settings.cache_retention_s.0,
        );
        let mut totals = HashMap::new();
        entries.retain(|entry| {
            let total = totals.entry(entry.owner.clone()).or_insert(0);
            *total += entry.added_bytes.max(MIN_STEP_SIZE.0);
            *total > self.settings.cache_size.0 || entry.last_used < oldest
        });
        self.evict(&entries).await
    }

    pub(in crate::images) async fn entries(&self, owner: Option<&str>) -> Result<Vec<CacheEntry>> {
        Ok(self.store.cache_entries(owner, now()).await?)
    }

    /// Leaves the steps that a build is using.
    pub(in crate::images) async fn evict(&self, entries: &[CacheEntry]) -> Result<()> {
        let keys = Vec::from_iter(entries.iter().map(|entry| entry.key.as_str()));
        Ok(self.store.evict_steps(&keys, now()).await?)
    }
}

impl Hold {
    pub(super) fn key(&self, index: usize) -> &str {
        &self.keys[index]
    }

    /// The cached result of each step, which is held from now on.
    ///
    /// A step that was run again has the same key, so the results that were built on its earlier run
    /// would still be found. They are older than it, and are dropped here, as are results whose files are gone.
    pub(super) async fn look_up(&self, job: &Job) -> Result<Vec<Option<CachedStep>>> {
        let found = self.store.cached_steps(&self.all_keys()).await?;
        // For each step, when it or any step beneath it was last run.
        let (mut results, mut last_runs) = (Vec::new(), Vec::new());
        for (index, key) in self.keys.iter().enumerate() {
            let beneath =
                job.earlier_steps(index).map(|earlier| last_runs[earlier]).max().flatten();
            let mut result = found.get(key).cloned();
            let is_unusable = |CachedStep { snapshot, .. }: &mut CachedStep| {
                let is_lost =
                    !snapshot.is_pushed() && !job.backend.driver.has_snapshot(&snapshot.handle);
                is_lost || Some(snapshot.created_at) < beneath
            };
            if let Some(stale) = result.take_if(is_unusable) {
                self.store.forget_step(key, &stale.snapshot.id).await?;
            }
            last_runs.push(beneath.max(result.as_ref().map(|it| it.snapshot.created_at)));
            results.push(result);
        }
        self.keep(results.iter().flatten()).await.map(|()| results)
    }

    async fn keep(&self, steps: impl IntoIterator<Item = &CachedStep>) -> Result<()> {
        let ids = Vec::from_iter(steps.into_iter().map(|step| step.snapshot.id.clone()));
        Ok(self.store.hold_snapshots(&self.holder, &ids, now() + LEASE).await?)
    }

    /// Returns the step's result, waiting for a build that is running it. `None` means that this build
    /// must run it, and others now wait.
    pub(super) async fn claim(&self, index: usize, log: &Log) -> Result<Option<CachedStep>> {
        let (key, owner) = (self.key(index), self.owner.as_deref());
        let delays = retry::delays(Duration::from_millis(20), Duration::from_millis(500));
        for (round, delay) in delays.enumerate() {
            if self.store.claim_step(key, owner, &self.holder, now(), now() + LEASE).await? {
                break;
            }
            if let Some(cached) = self.store.cached_steps(&[key]).await?.remove(key) {
                return self.keep([&cached]).await.map(|()| Some(cached));
            }
            if round == 0 {
                log.write(LineKind::Note, "waiting for an equal build").await;
            }
            sleep(delay).await;
        }
        Ok(None)
    }

    pub(super) async fn publish(
        &self,
        index: usize,
        step: &CachedStep,
        added_bytes: u64,
    ) -> Result<()> {
        self.keep([step]).await?;
        Ok(self.store.put_step(self.key(index), step, added_bytes, now()).await?)
    }

    pub(super) async fn keep_renewing(&self) -> Infallible {
        loop {
            sleep(LEASE / 4).await;
            self.store.lease_steps(&self.holder, &self.all_keys(), now(), now() + LEASE).await.ok();
        }
    }

    /// If this fails, the leases lapse by themselves.
    pub(super) async fn release(&self) {
        let past = now() - Duration::from_millis(1);
        self.store.lease_steps(&self.holder, &self.all_keys(), now(), past).await.ok();
    }

    fn all_keys(&self) -> Vec<&str> {
        self.keys.iter().map(String::as_str).collect()
    }
}
