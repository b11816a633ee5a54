//! Pushes a snapshot's files to a registry as an image.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Seek},
    path::{Path, PathBuf},
};

use flate2::{Compression, write::GzEncoder};
use reqwest::Body;
use sandgate_jail::Task;
use sandgate_model::Image;
use serde_json::{Map, Value, json};
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use super::{
    cache::{Cache, PIN, SCRATCH},
    config::ImagesConfig,
    error::{ImageError, Result},
    layer::SizeBudget,
    record::ImageRecord,
};
use crate::{
    local::{jail, storage::if_present},
    registry::{Access, Descriptor, Digest, DigestWriter, Reference, Repository, media_type},
};

/// The files that the runtime adds to every sandbox, which are left out of the image. `.sandgate`
/// contains the caller's environment variables.
const RUNTIME_FILES: [&str; 6] =
    [".sandgate", ".dockerenv", "etc/mtab", "etc/hosts", "etc/hostname", "etc/resolv.conf"];

struct PackedLayer {
    uncompressed: Digest,
    size: u64,
    blob: Descriptor,
    content: File,
}

/// Pushes an image made of `layers`, given topmost first, based on the image that is pinned in `pins`.
pub(super) async fn push(
    cache: &Cache,
    config: &ImagesConfig,
    pins: &Path,
    layers: &[PathBuf],
    target: &Image,
) -> Result<()> {
    let base = if_present(fs::read(pins.join(PIN)))?.ok_or_else(|| {
        ImageError::invalid("the sandbox runs on `host`, whose files stay on this machine")
    })?;
    let name: Reference = target.reference.trim().parse()?;
    let repository = Repository::open(target, Access::Push, &config.registries()).await?;

    let inherited = cache.layer_folders(&ImageRecord::parse(&base)?);
    let mut budget = SizeBudget { limit: config.max_size, used: 0 };
    let (mut blobs, mut diff_ids) = (Vec::new(), Vec::new());
    for folder in layers.iter().rev() {
        let left_out = if inherited.contains(folder) { &[][..] } else { &RUNTIME_FILES };
        let packed = pack(cache, folder, left_out, budget).await?;
        let pieces = ReaderStream::with_capacity(tokio::fs::File::from(packed.content), 1 << 18);
        repository.push_blob(&packed.blob, Body::wrap_stream(pieces)).await?;
        budget.used += packed.size;
        diff_ids.push(packed.uncompressed.to_string());
        blobs.push(packed.blob);
    }

    let mut config: Map<String, Value> = serde_json::from_slice(&base)?;
    config.insert("rootfs".into(), json!({ "type": "layers", "diff_ids": diff_ids }));
    config.insert("created".into(), json!(jiff::Timestamp::now()));
    // Drop the history, because its entries would have to match the new list of layers.
    config.remove("history");
    let content = serde_json::to_vec(&config)?;
    let config = describe(media_type::CONFIG, Digest::of(&content), content.len() as u64);
    repository.push_blob(&config, content.into()).await?;
    repository.push_manifest(&config, &blobs).await?;
    Ok(cache.forget_pulled(&name)?)
}

async fn pack(
    cache: &Cache,
    folder: &Path,
    left_out: &[&str],
    budget: SizeBudget,
) -> Result<PackedLayer> {
    let content = tempfile::tempfile_in(cache.folder.join(SCRATCH))?;
    let task = Task::PackLayer { left_out: left_out.iter().map(PathBuf::from).collect() };
    let mut helper = cache.start_helper(folder, task)?;
    let pipe = helper.stdout.take().ok_or(io::Error::from(ErrorKind::BrokenPipe))?;
    let tar = File::from(pipe.into_owned_fd()?);
    let packed = spawn_blocking(move || compress(tar, content, budget)).await??;
    jail::stdout_or_error(helper.wait_with_output().await?)?;
    Ok(packed)
}

fn compress(tar: File, content: File, budget: SizeBudget) -> Result<PackedLayer> {
    let mut writer =
        DigestWriter::new(GzEncoder::new(DigestWriter::new(content), Compression::new(3)));
    let size = budget.copy(tar, &mut writer)?;
    let (encoder, uncompressed) = writer.finish();
    let (mut content, compressed) = encoder.finish()?.finish();
    let blob = describe(media_type::GZIP_LAYER, compressed, content.stream_position()?);
    content.rewind()?;
    Ok(PackedLayer { uncompressed, size, blob, content })
}

fn describe(media_type: &str, digest: Digest, size: u64) -> Descriptor {
    Descriptor {
        media_type: media_type.into(),
        digest: digest.to_string(),
        size,
        ..Default::default()
    }
}
