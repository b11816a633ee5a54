//! Lists and frees what is stored: built images, templates, snapshots, pulled images and cached steps.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use derive_new::new;
use jiff::Timestamp;
use sandgate_backends::{Audience, CachedImage};
use sandgate_model::{
    Build, Snapshot, SnapshotId, StorageRegistry, Template, TemplateName,
    scheduling::{ImageAliases, in_full},
};
use sandgate_store::{CacheEntry, Store};
use serde::Serialize;

use super::{builder::BuildCache, snapshots::Snapshots, templates::Templates};
use crate::{
    Error, Result,
    auth::{Caller, Keys},
    backends::{Backends, ConfiguredBackend},
    now,
};

/// The shortest beginning of an image's id that selects it.
const MIN_ID_DIGITS: usize = 12;

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Catalogue {
    store: Store,
    keys: Arc<Keys>,
    backends: Arc<Backends>,
    aliases: Arc<ImageAliases>,
    snapshots: Arc<Snapshots>,
    templates: Arc<Templates>,
    cache: Arc<BuildCache>,
}

pub struct Entry {
    pub kind: EntryKind,
    /// What a start calls it. `None` for a pulled image whose name is not known.
    pub name: Option<String>,
    pub id: String,
    pub owner: Option<String>,
    pub backend: Option<String>,
    pub size: Option<u64>,
    /// When it was last started, or else when it was made.
    pub last_used: Timestamp,
    pub is_in_use: bool,
    item: Item,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    Built,
    Template,
    Snapshot,
    Pulled,
    Imported,
}

enum Item {
    Template(Box<Template>),
    Snapshot(SnapshotId),
    Cached(Arc<ConfiguredBackend>, CachedImage),
}

#[derive(Default)]
pub struct CacheUse {
    pub steps: usize,
    pub bytes: u64,
}

impl Catalogue {
    /// Most recently used first.
    pub async fn list(&self, caller: &Caller) -> Result<(Vec<Entry>, CacheUse)> {
        Ok((self.entries(caller).await?, CacheUse::of(&self.cache.entries(caller.scope()).await?)))
    }

    /// Removes what a start would take `name` for, or what has this id.
    pub async fn remove(&self, caller: &Caller, name: &str) -> Result<()> {
        let mut entries = self.entries(caller).await?;
        let of_another_key =
            entries.iter().any(|it| it.is_called(name.trim(), it.owner.as_deref()));
        entries.retain(|entry| entry.is_called(name.trim(), caller.key()));
        if entries.is_empty() && of_another_key {
            return Err(Error::invalid(
                "image",
                format_args!("`{name}` is another key's, so give its id"),
            ));
        }
        // A built image hides a pulled one of the same name, which therefore stays.
        if entries.iter().any(|entry| !matches!(entry.item, Item::Cached(..))) {
            entries.retain(|entry| !matches!(entry.item, Item::Cached(..)));
        }
        entries.first().ok_or_else(|| Error::not_found("image", name))?;
        entries.retain(|entry| entry.may_be_removed_by(caller));
        entries.first().ok_or(Error::AdminOnly)?;
        if entries.iter().any(|entry| entry.is_in_use && entry.kind == EntryKind::Pulled) {
            return Err(Error::Conflict(format!(
                "`{name}` is in use by a sandbox, a snapshot, a built image or the build cache"
            )));
        }
        for entry in &entries {
            self.remove_entry(caller, entry).await?;
        }
        Ok(())
    }

    /// Removes the cached steps and pulled images that have not been used for this long. With `all`,
    /// built images, templates and snapshots go too. Returns what went.
    pub async fn prune(
        &self,
        caller: &Caller,
        unused_for: Duration,
        all: bool,
    ) -> Result<(Vec<Entry>, CacheUse)> {
        let oldest = now().checked_sub(unused_for).unwrap_or(Timestamp::MIN);
        let remove_unused = async |is_wanted: fn(&Entry) -> bool| {
            let mut entries = self.entries(caller).await?;
            entries.retain(|it| {
                is_wanted(it)
                    && !it.is_in_use
                    && it.last_used <= oldest
                    && it.may_be_removed_by(caller)
            });
            for entry in &entries {
                self.remove_entry(caller, entry).await?;
            }
            Result::Ok(entries)
        };
        // A template that only names an image takes no space, and its starts are not on record.
        let is_saved = |it: &Entry| !matches!(it.item, Item::Cached(..)) && it.backend.is_some();
        let mut removed = if all { remove_unused(is_saved).await? } else { Vec::new() };

        let mut steps = self.cache.entries(caller.scope()).await?;
        steps.retain(|step| step.last_used <= oldest && !step.is_held);
        self.cache.evict(&steps).await?;
        // Pulled images come last, since all of the above may have kept them in use.
        self.snapshots.clone().remove_deleted().await?;
        removed.extend(remove_unused(|it| it.kind == EntryKind::Pulled).await?);
        Ok((removed, CacheUse::of(&steps)))
    }

    async fn remove_entry(&self, caller: &Caller, entry: &Entry) -> Result<()> {
        match &entry.item {
            Item::Snapshot(id) => self.snapshots.delete(caller, id).await,
            Item::Cached(backend, image) => Ok(backend.driver.remove_cached_image(image).await?),
            Item::Template(newest) => {
                // The builds that it hides would otherwise come back.
                for build in self.store.templates(newest.owner.as_deref(), &newest.name).await? {
                    if build.id == newest.id
                        || (build.is_superseded_by(newest)
                            && matches!(build.build, Build::Ready(_)))
                    {
                        self.templates.delete_build(&build).await?;
                    }
                }
                Ok(())
            }
        }
    }

    async fn entries(&self, caller: &Caller) -> Result<Vec<Entry>> {
        let mut entries = self.saved(caller).await?;
        entries.extend(self.cached(caller).await?);
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.last_used));
        Ok(entries)
    }

    async fn saved(&self, caller: &Caller) -> Result<Vec<Entry>> {
        let snapshots = self.store.snapshots(caller.scope()).await?;
        let uses =
            self.store.snapshot_uses(&Vec::from_iter(snapshots.iter().map(|it| &it.id))).await?;
        let of_snapshot = |snapshot: &Snapshot| {
            let used = uses.get(snapshot.id.as_str()).copied().unwrap_or_default();
            Entry {
                kind: EntryKind::Snapshot,
                name: Some(snapshot.id.to_string()),
                id: snapshot.id.to_string(),
                owner: snapshot.owner.clone(),
                backend: Some(snapshot.backend.clone()),
                size: snapshot.size,
                last_used: used.last_start.unwrap_or(snapshot.created_at),
                is_in_use: used.is_in_use,
                item: Item::Snapshot(snapshot.id.clone()),
            }
        };
        let by_id: HashMap<_, _> = snapshots.iter().map(|it| (&it.id, it)).collect();
        let (mut entries, mut named, mut seen) = (Vec::new(), HashSet::new(), HashSet::new());
        for template in self.store.all_templates(caller.scope()).await? {
            named.extend(template.snapshot().cloned());
            let is_ready = matches!(template.build, Build::Ready(_));
            if !is_ready
                || !seen.insert((
                    template.owner.clone(),
                    template.name.clone(),
                    template.tags.clone(),
                ))
            {
                continue;
            }
            let files = template.snapshot().and_then(|id| by_id.get(id)).map(|it| of_snapshot(it));
            entries.push(Entry {
                kind: if template.is_image { EntryKind::Built } else { EntryKind::Template },
                name: Some(template.full_name()),
                id: template.id.to_string(),
                owner: template.owner.clone(),
                size: files.as_ref().and_then(|it| it.size),
                last_used: files
                    .as_ref()
                    .map_or(template.created_at, |it| it.last_used.max(template.created_at)),
                is_in_use: files.as_ref().is_some_and(|it| it.is_in_use),
                backend: files.and_then(|it| it.backend),
                item: Item::Template(template.into()),
            });
        }
        entries.extend(snapshots.iter().filter(|it| !named.contains(&it.id)).map(of_snapshot));
        Ok(entries)
    }

    async fn cached(&self, caller: &Caller) -> Result<Vec<Entry>> {
        let owners = match caller.scope() {
            Some(key) => vec![Some(key.to_owned())],
            None => self.keys.names().into_iter().map(Some).chain([None]).collect(),
        };
        let logins = self
            .aliases
            .logins()
            .iter()
            .filter(|it| caller.scope().is_none_or(|key| it.allows(key)));
        let logins = logins.map(|login| Audience::OperatorLogin(login.id()));
        let known = Vec::from_iter(
            owners.into_iter().map(Audience::Owner).chain(logins).chain([Audience::Everyone]),
        );
        let (mut entries, mut seen) = (Vec::new(), HashSet::new());
        for backend in self.backends.all() {
            for image in backend.driver.cached_images(&known).await? {
                // Backends on one data folder share their images.
                let is_new =
                    seen.insert((image.id.clone(), image.names.clone(), image.audience.clone()));
                if is_new && (image.audience.is_some() || caller.scope().is_none()) {
                    entries.push(Entry::of_cached(backend, image));
                }
            }
        }
        Ok(entries)
    }
}

impl Entry {
    fn of_cached(backend: &Arc<ConfiguredBackend>, image: CachedImage) -> Self {
        Self {
            kind: if image.is_imported { EntryKind::Imported } else { EntryKind::Pulled },
            name: image.names.iter().find(|name| !StorageRegistry::is_reserved(name)).cloned(),
            id: image.id.clone(),
            owner: match &image.audience {
                Some(Audience::Owner(owner)) => owner.clone(),
                _ => None,
            },
            backend: Some(backend.name.clone()),
            size: Some(image.size),
            last_used: image.last_used,
            is_in_use: image.is_in_use,
            item: Item::Cached(backend.clone(), image),
        }
    }

    fn is_called(&self, name: &str, for_key: Option<&str>) -> bool {
        let digits = name.trim_start_matches("sha256:");
        let has_id = digits.len() >= MIN_ID_DIGITS
            && self.id.trim_start_matches("sha256:").starts_with(digits);
        has_id
            || match &self.item {
                Item::Snapshot(_) => false,
                Item::Cached(_, image) => {
                    let full = in_full(name);
                    image
                        .names
                        .iter()
                        .any(|it| *it == full || it.strip_suffix(":latest") == Some(&full))
                }
                Item::Template(template) => {
                    let names = [name.parse(), TemplateName::of_image(name)].into_iter().flatten();
                    let mut tags = names
                        .filter(|it| it.name == template.name)
                        .map(|it| it.tag_or_default().to_owned());
                    template.owner.as_deref() == for_key
                        && tags.any(|tag| template.tags.contains(&tag))
                }
            }
    }

    /// What all keys share is for an admin to remove.
    fn may_be_removed_by(&self, caller: &Caller) -> bool {
        caller.scope().is_none_or(|key| self.owner.as_deref() == Some(key))
    }
}

impl CacheUse {
    fn of(entries: &[CacheEntry]) -> Self {
        Self { steps: entries.len(), bytes: entries.iter().map(|entry| entry.added_bytes).sum() }
    }
}
