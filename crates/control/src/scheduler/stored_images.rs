//! Snapshots as images in the `[storage]` registry, from which any backend can start them.

use std::sync::Arc;

use derive_new::new;
use sandgate_backends::{BackendError, KeyedMutex, Progress, Source, delete_stored_image};
use sandgate_link::calls::Env;
use sandgate_model::{Image, Snapshot, SnapshotId, StorageRegistry, StoredImage};
use sandgate_store::Store;

use crate::{
    Error, Result,
    auth::Sealer,
    backends::{Backends, ConfiguredBackend},
    digest::digest,
};

#[derive(new)]
pub(crate) struct StoredImages {
    store: Store,
    backends: Arc<Backends>,
    storage: Option<Arc<StorageRegistry>>,
    sealer: Arc<Sealer>,
    /// Starts that need the same snapshot push it one at a time, so that only the first has to.
    #[new(default)]
    push_locks: KeyedMutex<SnapshotId>,
}

impl StoredImages {
    pub(crate) fn is_configured(&self) -> bool {
        self.storage.is_some()
    }

    /// Where the snapshot is or would be stored. Each owner has a repository, so that a registry's
    /// own tools can tell their images apart.
    pub(crate) fn place_of(&self, snapshot: &Snapshot) -> Option<StoredImage> {
        let owner = hex::encode(digest(&snapshot.owner));
        let reference = self.storage.as_ref()?.reference(&owner, snapshot.id.as_str());
        Some(snapshot.stored.clone().unwrap_or(StoredImage {
            reference,
            is_pushed: false,
            is_only_copy: false,
        }))
    }

    /// The storage's login is never sent to a registry that was configured earlier.
    pub(crate) fn image(&self, StoredImage { reference, .. }: &StoredImage) -> Result<Image> {
        let storage = self.storage.as_ref().filter(|it| it.is_on_same_host(reference));
        let host = reference.split('/').next().unwrap_or_default();
        let elsewhere = || Error::Elsewhere(format!("the `[storage]` registry {host}"));
        Ok(Image::stored(reference.clone(), storage.ok_or_else(elsewhere)?.clone()))
    }

    /// The image from which any backend could start the snapshot. `None` if it must start where it was made.
    pub(crate) fn portable_image(&self, snapshot: &Snapshot) -> Result<Option<Image>> {
        if let Some(only) = snapshot.stored.as_ref().filter(|it| it.is_only_copy) {
            self.variables(snapshot)?;
            return self.image(only).map(Some);
        }
        let can_move = snapshot.is_portable
            && (snapshot.is_pushed() || self.backends.of_snapshot(snapshot).is_ok())
            && self.variables(snapshot).is_ok();
        Ok(self.place_of(snapshot).filter(|_| can_move).and_then(|place| self.image(&place).ok()))
    }

    /// What `backend` makes a machine from. Pushes the snapshot first, if that is needed.
    pub(crate) async fn source_on(
        &self,
        backend: &ConfiguredBackend,
        snapshot: &Snapshot,
        progress: &Progress,
    ) -> Result<Source> {
        let holder = self.backends.at(&snapshot.backend, snapshot.node.as_deref());
        let is_holder =
            !snapshot.is_only_stored() && holder.is_ok_and(|holder| holder.name == backend.name);
        if is_holder && (!snapshot.is_pushed() || backend.driver.has_snapshot(&snapshot.handle)) {
            return Ok(Source::Snapshot(snapshot.handle.clone()));
        }
        progress.send_replace("pushing the snapshot to the storage registry".into());
        let stored = self.push(snapshot).await?.stored;
        let stays =
            || Error::invalid("backend", format!("the snapshot is on `{}`", snapshot.backend));
        self.image(&stored.ok_or_else(stays)?).map(Source::Image)
    }

    /// Does nothing if there is no registry, or the snapshot would not work elsewhere.
    pub(crate) async fn push(&self, snapshot: &Snapshot) -> Result<Snapshot> {
        if snapshot.is_pushed() || !snapshot.is_portable || !self.is_configured() {
            return Ok(snapshot.clone());
        }
        let _lock = self.push_locks.lock(snapshot.id.clone()).await;
        let gone = || Error::not_found("snapshot", &snapshot.id);
        let mut latest = self.store.snapshot(&snapshot.id).await?.ok_or_else(gone)?;
        let Some(place) = self.place_of(&latest).filter(|it| !it.is_pushed) else {
            return Ok(latest);
        };
        let (holder, image) = (self.backends.of_snapshot(&latest)?, self.image(&place)?);
        latest.stored = Some(place.clone());
        if self.store.rewrite_snapshot(&latest).await? {
            holder.driver.commit(&Source::Snapshot(latest.handle.clone()), &image).await?;
            latest.stored = Some(StoredImage { is_pushed: true, ..place });
            if self.store.rewrite_snapshot(&latest).await? {
                return Ok(latest);
            }
            // It was deleted during the push, when there was no image to remove yet.
            delete_stored_image(&image).await?;
        }
        Err(gone())
    }

    pub(crate) async fn delete(&self, stored: &StoredImage) -> Result<()> {
        if !delete_stored_image(&self.image(stored)?).await? {
            tracing::warn!(
                image = stored.reference,
                "the storage registry allows no deletion, so this stays"
            );
        }
        Ok(())
    }

    pub(crate) fn seal(&self, snapshot: &mut Snapshot, variables: &Env) {
        let are_needed = self.is_configured() && snapshot.is_portable && !variables.is_empty();
        snapshot.sealed_variables = are_needed.then(|| self.sealer.seal(&snapshot.id, variables));
    }

    pub(crate) fn variables(&self, snapshot: &Snapshot) -> Result<Env> {
        let Some(sealed) = &snapshot.sealed_variables else { return Ok(Env::new()) };
        let cause =
            "the snapshot's variables were encrypted with another token secret than this gateway's";
        Ok(self.sealer.open(&snapshot.id, sealed).ok_or_else(|| BackendError::permanent(cause))?)
    }
}
