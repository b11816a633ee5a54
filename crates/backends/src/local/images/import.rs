//! Images that come from a file. These calls need no gateway, and do not disturb one that runs.

use std::{fs::File, io::Seek, path::Path, sync::Arc};

use tokio::task::spawn_blocking;

use super::{
    archive::{Archive, ArchivedImage},
    cache::{Audience, Cache, Scratch},
    config::ImagesConfig,
    error::{ImageError, Result},
    layer::{self, Room},
};
use crate::{
    BackendError,
    local::{jail::Jail, storage},
    registry::{Reference, RegistryError},
};

/// Puts the images of an OCI or `docker save` archive, compressed or not, into the cache of the local
/// backends on `data_dir`, for every key. Returns their names.
pub async fn import_image(
    data_dir: &Path,
    archive: &Path,
) -> std::result::Result<Vec<String>, BackendError> {
    let imported = async {
        let file = File::open(archive)?;
        let cache = open_cache(data_dir).await?;
        let scratch = cache.blocking(Cache::scratch).await?;
        let names = import(&cache, file, archive, &scratch).await;
        cache.discard(&scratch).await;
        storage::flush(&cache.folder).await?;
        names
    };
    imported.await.map_err(|error| {
        error.report(|cause| format!("cannot import {}: {cause}", archive.display()))
    })
}

/// Takes back an import. The files go once nothing uses them and the cache needs the room.
pub async fn remove_imported_image(
    data_dir: &Path,
    name: &str,
) -> std::result::Result<(), BackendError> {
    let removed = async {
        let existed = open_cache(data_dir).await?.forget_imported(&name.trim().parse()?)?;
        existed.then_some(()).ok_or_else(|| ImageError::invalid("no such image was imported"))
    };
    removed.await.map_err(|error| error.report(|cause| format!("cannot remove `{name}`: {cause}")))
}

async fn open_cache(data_dir: &Path) -> Result<Cache> {
    Ok(Cache::open(&data_dir.join("local/images"), Arc::new(Jail::new().await?))?)
}

async fn import(cache: &Cache, file: File, path: &Path, scratch: &Scratch) -> Result<Vec<String>> {
    let room = Room { limit: ImagesConfig::default().max_size, used: 0 };
    let spool = tempfile::tempfile_in(&scratch.path)?;
    let images = spawn_blocking(move || Archive::index(seekable(file, spool, room)?)?.images());
    let mut imported = Vec::new();
    for image in images.await?? {
        let names = names_of(&image, path)?;
        let ArchivedImage { config, layers, .. } = image;
        let held = cache.blocking(move |cache| cache.admit(&config)).await?;
        let mut room = room;
        for (digest, blob) in held.record.match_layers(layers)? {
            room.used += match cache.reusable_layer(&digest, &Audience::Everyone) {
                Some(size) => size,
                None => cache.add_layer(digest, blob, &Audience::Everyone, room, scratch).await?,
            };
        }
        for name in names {
            cache.name_imported(&held, &name, scratch)?;
            imported.push(name.whole());
        }
    }
    if imported.is_empty() { Err(RegistryError::OtherPlatform.into()) } else { Ok(imported) }
}

/// The archive's table of contents comes last, so a pipe or a compressed file is copied out first.
fn seekable(mut file: File, mut spool: File, room: Room) -> Result<File> {
    if file.metadata()?.is_file() {
        if !layer::is_compressed(&file)? {
            return Ok(file);
        }
        file.rewind()?;
    }
    room.copy(layer::decompressed(file)?, &mut spool)?;
    Ok(spool)
}

/// An image with only a tag, or not even that, is named after the file.
fn names_of(image: &ArchivedImage, archive: &Path) -> Result<Vec<Reference>> {
    let stem = archive.file_prefix().unwrap_or_default().to_string_lossy().to_lowercase();
    let complete = |name: &str| match name.contains([':', '/']) {
        true => name.parse(),
        false => format!("{stem}:{name}").parse(),
    };
    let names = image.names.iter().map(String::as_str);
    let names = names.chain(image.names.is_empty().then_some("latest"));
    names.map(|name| Ok(complete(name)?)).collect()
}
