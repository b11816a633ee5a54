//! Imports images from archive files. These functions need no running gateway, and are safe to call
//! while a gateway runs.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek},
    path::Path,
    sync::Arc,
};

use sandgate_archive::{decompressed, is_compressed};
use tokio::task::spawn_blocking;

use super::{
    archive::{Archive, ArchivedImage},
    cache::{Cache, ScratchFolder},
    config::ImagesConfig,
    error::Result,
    layer::SizeBudget,
};
use crate::{
    Audience, BackendError,
    local::{jail::Jail, storage},
    registry::{Reference, RegistryError},
};

const CACHE: &str = "local/images";

/// Puts the images of an OCI or `docker save` archive, compressed or not, into the cache of the local
/// backends on `data_dir`, where every API key may use them. Returns the images' names.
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

/// Undoes an import, and returns whether there was one. The files are removed once nothing uses them
/// and the cache needs the space.
pub async fn remove_imported_image(
    data_dir: &Path,
    name: &str,
) -> std::result::Result<bool, BackendError> {
    let (Ok(reference), true) = (name.trim().parse(), data_dir.join(CACHE).is_dir()) else {
        return Ok(false);
    };
    let removed = async { Result::Ok(open_cache(data_dir).await?.forget_imported(&reference)?) };
    removed.await.map_err(|error| error.report(|cause| format!("cannot remove `{name}`: {cause}")))
}

async fn open_cache(data_dir: &Path) -> Result<Cache> {
    Ok(Cache::open(&data_dir.join(CACHE), Arc::new(Jail::new().await?))?)
}

async fn import(
    cache: &Cache,
    file: File,
    path: &Path,
    scratch: &ScratchFolder,
) -> Result<Vec<String>> {
    let budget = SizeBudget { limit: ImagesConfig::default().max_size, used: 0 };
    let spool = tempfile::tempfile_in(&scratch.path)?;
    let images = spawn_blocking(move || Archive::index(seekable(file, spool, budget)?)?.images());
    let mut imported = Vec::new();
    for image in images.await?? {
        let names = names_of(&image, path)?;
        let ArchivedImage { config, layers, .. } = image;
        let locked = cache.blocking(move |cache| cache.add_record(&config)).await?;
        let mut budget = budget;
        for (digest, blob) in locked.record.match_layers(layers)? {
            budget.used += match cache.reusable_layer(&digest, &Audience::Everyone) {
                Some(size) => size,
                None => cache.add_layer(digest, blob, &Audience::Everyone, budget, scratch).await?,
            };
        }
        for name in names {
            cache.link_imported_name(&locked, &name, scratch)?;
            imported.push(name.whole());
        }
    }
    if imported.is_empty() { Err(RegistryError::UnsupportedPlatform.into()) } else { Ok(imported) }
}

/// Returns the archive as a seekable, uncompressed file. The archive's manifest comes last, so a
/// pipe or a compressed file is first copied to `spool`.
fn seekable(mut file: File, mut spool: File, budget: SizeBudget) -> Result<File> {
    if file.metadata()?.is_file() {
        if !is_compressed(BufReader::new(&file).fill_buf()?) {
            return Ok(file);
        }
        file.rewind()?;
    }
    budget.copy(decompressed(file)?, &mut spool)?;
    Ok(spool)
}

/// Returns the image's names. An image that has only a tag, or no name at all, is named after the
/// archive's file.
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
