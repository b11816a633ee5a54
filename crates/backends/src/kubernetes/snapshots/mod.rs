//! Saves a pod's files as an image in the `[storage]` registry.
//!
//! Only the sandbox agent can see those files, so it packs what has changed, and the gateway puts that on
//! top of the pod's image. If the gateway cannot read that image, all of the files go into one layer.

mod base;

use std::{io, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Container, Pod};
use sandgate_archive::{LayerIndex, Listing};
use sandgate_link::{
    Link, LinkError,
    calls::{PackChanges, PackedChanges},
};
use sandgate_model::{Image, ImageConfig};
use tokio_util::io::{StreamReader, SyncIoBridge};

use self::base::{Bases, Unreadable, read_layer};
use super::{
    config::{KubernetesConfig, Resource},
    names::CONTAINER,
};
use crate::{
    BackendError, Context, NewSnapshot, Saved,
    error::Result,
    registry::{self, Access, Layer, Registries, RegistryError, Repository, with_retries},
};

/// A tar archive with no entries.
const EMPTY_LAYER: [u8; 1024] = [0; 1024];

pub(super) struct Snapshots {
    pub has_storage: bool,
    pub registries: Registries,
    bases: Bases,
    /// The workspace's path, if it is a volume.
    volume: Option<String>,
}

impl Snapshots {
    pub(super) fn new(config: &KubernetesConfig, context: &Context) -> Self {
        let storage = context.storage.as_deref();
        Self {
            has_storage: storage.is_some(),
            registries: storage.into_iter().fold(config.registries(), Registries::with_storage),
            bases: Bases::new(context.logins.clone()),
            volume: (config.resource == Resource::Sandbox).then(|| config.workspace.path.clone()),
        }
    }

    pub(super) async fn take(&self, link: &Link, pod: &Pod, new: &NewSnapshot) -> Result<Saved> {
        let target = target_of(new)?;
        let container =
            pod.spec.iter().flat_map(|it| &it.containers).find(|it| it.name == CONTAINER);
        let container =
            container.ok_or_else(|| BackendError::permanent("the pod is not a sandbox's"))?;
        let (base, mut listing) = match self
            .bases
            .read(pod, container, target, &self.registries)
            .await
        {
            Ok((base, listing)) => (Some(base), listing),
            Err(Unreadable::ForNow(error)) => return Err(error.cannot("read the pod's image")),
            Err(Unreadable::Always(cause)) if container.env_from.is_some() => {
                return Err(BackendError::permanent(format_args!(
                    "the gateway cannot read the pod's image ({cause}), and so cannot tell the image's \
                     variables from those of `envFrom`"
                )));
            }
            Err(Unreadable::Always(cause)) => {
                tracing::info!(
                    pod = pod.metadata.name,
                    cause,
                    "saving all files, not only the changes"
                );
                (None, Listing::default())
            }
        };
        let push = async {
            let to = Repository::open(target, Access::Push, &self.registries).await?;
            let copy_base = async {
                let Some(base) = &base else { return Ok(Vec::new()) };
                to.copy_layers(&base.repository, &base.layers).await.map(|()| base.layers.clone())
            };
            let (mut layers, (added, packed)) =
                tokio::try_join!(copy_base, self.push_changes(link, &to, &mut listing))?;
            let added_bytes = size_of(&added);
            layers.extend(added);
            let config = base.is_none().then(|| config_of(packed, container));
            to.push_image(base.as_ref().map(|it| &it.config[..]), config.as_ref(), &layers).await?;
            Ok(saved(new, &layers, added_bytes))
        };
        push.await.map_err(|error: RegistryError| error.cannot("save the pod's files"))
    }

    /// The first layer is made while the sandbox runs. The second has what changed meanwhile, and is
    /// made while its processes are stopped.
    async fn push_changes(
        &self,
        link: &Link,
        to: &Repository,
        listing: &mut Listing,
    ) -> registry::Result<(Vec<Layer>, PackedChanges)> {
        let mut call = PackChanges { after: None, volume: self.volume.clone() };
        let mut layers = Vec::new();
        loop {
            let names = Bytes::from(listing.encode());
            let (layer, index, packed) =
                with_retries(|| push_pass(link, to, &call, names.clone())).await?;
            if !index.is_empty() {
                listing.apply(&index)?;
                self.bases.remember(&layer, index.into());
                layers.push(layer);
            }
            if call.after.replace(packed.mark.clone()).is_some() {
                return Ok((layers, packed));
            }
        }
    }

    pub(super) async fn derive(
        &self,
        from: Option<&Image>,
        config: &ImageConfig,
        new: &NewSnapshot,
    ) -> Result<Saved> {
        let layers = self.copy(from, Some(config), target_of(new)?).await;
        Ok(saved(new, &layers.map_err(|error| error.cannot("store the image"))?, 0))
    }

    pub(super) async fn commit(&self, from: &Image, target: &Image) -> Result<()> {
        let copied = self.copy(Some(from), None, target).await;
        copied
            .map(drop)
            .map_err(|error| error.cannot(format_args!("push the image `{}`", target.reference)))
    }

    async fn copy(
        &self,
        from: Option<&Image>,
        config: Option<&ImageConfig>,
        target: &Image,
    ) -> registry::Result<Vec<Layer>> {
        let to = Repository::open(target, Access::Push, &self.registries).await?;
        let Some(from) = from else {
            let layers = vec![to.push_layer(|tar| tar.write_all(&EMPTY_LAYER)).await?.0];
            return to.push_image(None, config, &layers).await.map(|()| layers);
        };
        let from = Arc::new(Repository::open(from, Access::Pull, &self.registries).await?);
        let image = from.image().await?;
        let layers = image.layers()?;
        to.copy_layers(&from, &layers).await?;
        to.push_image(Some(&image.config), config, &layers).await.map(|()| layers)
    }
}

async fn push_pass(
    link: &Link,
    to: &Repository,
    call: &PackChanges,
    listing: Bytes,
) -> registry::Result<(Layer, LayerIndex, PackedChanges)> {
    let exchange = link.exchange(call, Some(stream::iter([Ok(listing)]).boxed())).await;
    let (packed, tar) = exchange.map_err(|error: LinkError| io::Error::other(error))?;
    if packed.architecture != std::env::consts::ARCH {
        return Err(io::Error::other("its node has another architecture than the gateway").into());
    }
    let tar = SyncIoBridge::new(StreamReader::new(tar));
    let (layer, index) = to.push_layer(move |output| read_layer(tar, output)).await?;
    Ok((layer, index, packed))
}

/// Stands in for the configuration of an image that the gateway cannot read. The variables that the pod
/// was given are left out, since they may be secret.
fn config_of(
    PackedChanges { env, folder, ids, .. }: PackedChanges,
    container: &Container,
) -> ImageConfig {
    let is_the_images = |(name, _): &(String, String)| {
        !["HOSTNAME", "HOME", "PWD", "OLDPWD", "SHLVL", "_"].contains(&name.as_str())
            && !name.starts_with("KUBERNETES_")
            && container.env.iter().flatten().all(|it| it.name != *name)
    };
    let env = env.into_iter().filter(is_the_images).map(|(name, value)| format!("{name}={value}"));
    let user = (ids != (0, 0)).then(|| format!("{}:{}", ids.0, ids.1));
    ImageConfig {
        env: Some(env.collect()),
        working_dir: Some(folder),
        user,
        ..ImageConfig::default()
    }
}

fn target_of(new: &NewSnapshot) -> Result<&Image> {
    new.stored.as_ref().ok_or_else(|| BackendError::unsupported("save without `storage.registry`"))
}

fn saved(new: &NewSnapshot, layers: &[Layer], added_bytes: u64) -> Saved {
    Saved {
        handle: new.id.to_string(),
        size: Some(size_of(layers)),
        added_bytes,
        is_portable: true,
    }
}

fn size_of(layers: &[Layer]) -> u64 {
    layers.iter().map(|layer| layer.blob.size).fold(0, u64::saturating_add)
}
