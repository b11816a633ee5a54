//! Finds what a start's origin stands for: an image in a registry, or a snapshot.

use std::sync::Arc;

use derive_new::new;
use sandgate_backends::Source;
use sandgate_link::calls::Env;
use sandgate_model::{
    Image, Snapshot, SnapshotId, Spec, StorageRegistry, TemplateName, scheduling::ImageAliases,
};
use sandgate_store::Store;

use super::{
    request::{Origin, StartRequest},
    stored_images::StoredImages,
};
use crate::{Error, Result, auth::Caller, backends::Backends};

#[derive(new)]
pub(crate) struct Origins {
    store: Store,
    backends: Arc<Backends>,
    aliases: Arc<ImageAliases>,
    stored: Arc<StoredImages>,
}

pub(super) struct Resolved {
    /// For a snapshot that can move, this is its stored image, which may be yet to push.
    pub source: Source,
    /// What lists and reports call it.
    pub image: String,
    /// The image at the bottom of its files, after aliases.
    pub base_image: String,
    pub snapshot: Option<Snapshot>,
    /// The defaults that a copy of a sandbox inherits.
    pub spec: Option<Spec>,
    pub variables: Env,
    pub pinned: Option<String>,
    /// The backend that made the snapshot, and so starts it fastest.
    pub preferred: Option<String>,
}

impl Origins {
    pub(super) async fn resolve(
        &self,
        caller: &Caller,
        request: &StartRequest,
    ) -> Result<Resolved> {
        let image = match &request.origin {
            Origin::Image(image) => image,
            Origin::Snapshot(id) => {
                return self.of_snapshot(find_snapshot(&self.store, caller, id).await?, request);
            }
        };
        let named = image.reference.trim().to_owned();
        if let Some(built) = self.built_image(caller, image).await? {
            return Ok(Resolved { image: named, spec: None, ..self.of_snapshot(built, request)? });
        }
        let mut image = self.aliases.resolve(caller.vouch_for(image.clone()), caller.scope());
        check_not_stored(&image)?;
        let base_image = image.reference.clone();
        if let Some(digest) = request.build.digest.as_ref().filter(|_| !base_image.contains('@')) {
            image.reference = format!("{base_image}@{digest}");
        }
        Ok(Resolved {
            source: Source::Image(image),
            image: named,
            base_image,
            snapshot: None,
            spec: None,
            variables: Env::new(),
            pinned: request.backend.clone(),
            preferred: None,
        })
    }

    /// Resolves an image for the operator.
    pub(super) fn operators(&self, image: Image) -> Image {
        self.aliases.resolve(Image { vouched: true, ..image }, None)
    }

    /// The image that the caller has built under this name.
    async fn built_image(&self, caller: &Caller, image: &Image) -> Result<Option<Snapshot>> {
        let Some(name) = TemplateName::of_image(&image.reference).ok().filter(|_| !image.is_host())
        else {
            return Ok(None);
        };
        let builds = self.store.templates(caller.key(), &name.name).await?;
        let mut tagged = builds
            .iter()
            .filter(|it| it.is_image && it.tags.iter().any(|it| it == name.tag_or_default()));
        match tagged.find_map(|it| it.snapshot()) {
            Some(id) => find_snapshot(&self.store, caller, id).await.map(Some),
            None => Ok(None),
        }
    }

    fn of_snapshot(&self, snapshot: Snapshot, request: &StartRequest) -> Result<Resolved> {
        let holder =
            self.backends.at(&snapshot.backend, snapshot.node.as_deref()).map(|it| it.name.clone());
        let (source, pinned, preferred) = match self.stored.portable_image(&snapshot)? {
            Some(image) => (Source::Image(image), request.backend.clone(), holder.ok()),
            None => {
                let holder = holder?;
                if request.backend.as_ref().is_some_and(|asked| *asked != holder) {
                    let hint = if snapshot.is_portable {
                        ", and moves only through `registry` in `[storage]`"
                    } else {
                        ""
                    };
                    return Err(Error::invalid(
                        "backend",
                        format!("the snapshot is on `{holder}`{hint}"),
                    ));
                }
                (Source::Snapshot(snapshot.handle.clone()), Some(holder), None)
            }
        };
        Ok(Resolved {
            source,
            image: snapshot.image.clone(),
            base_image: snapshot.base_image.clone().unwrap_or_else(|| snapshot.image.clone()),
            spec: Some(snapshot.spec.clone()),
            // Where it was made, the snapshot has its variables in a file as well.
            variables: self.stored.variables(&snapshot).unwrap_or_default(),
            snapshot: Some(snapshot),
            pinned,
            preferred,
        })
    }
}

pub(crate) async fn find_snapshot(
    store: &Store,
    caller: &Caller,
    id: &SnapshotId,
) -> Result<Snapshot> {
    let visible = store.snapshot(id).await?.filter(|it| caller.sees(it.owner.as_deref()));
    visible.ok_or_else(|| Error::not_found("snapshot", id))
}

/// Nodes and the operator's logins can read every key's stored images, so no caller may name one.
pub(crate) fn check_not_stored(image: &Image) -> Result<()> {
    match StorageRegistry::is_reserved(&image.reference) {
        true => Err(Error::invalid("image", "this name is reserved for the gateway's own storage")),
        false => Ok(()),
    }
}
