//! Pushes a snapshot's files to a registry as an image.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use sandgate_archive::RUNTIME_FILES;
use sandgate_jail::Task;
use sandgate_model::Image;

use super::{
    cache::{Cache, PIN},
    config::ImagesConfig,
    error::{ImageError, Result},
    layer::SizeBudget,
    record::ImageRecord,
};
use crate::{
    local::{
        jail,
        storage::{if_present, layer_of, own_config, size_of},
    },
    registry::{self, Access, Layer, Reference, Repository, with_retries},
};

/// The file beside a layer's files that says how they were last pushed. The same files always give
/// the same bytes, so a repository that has those needs nothing packed.
const PUSHED_AS: &str = "pushed.json";

/// Pushes an image made of `layers`, given topmost first, with the configuration that is in `pins`.
pub(super) async fn push(
    cache: &Cache,
    config: &ImagesConfig,
    pins: &Path,
    layers: &[PathBuf],
    target: &Image,
) -> Result<()> {
    let base = if_present(fs::read(pins.join(PIN)))?;
    let name: Reference = target.reference.trim().parse()?;
    let repository = Repository::open(target, Access::Push, &config.registries()).await?;

    let record = base.as_deref().map(ImageRecord::parse).transpose()?;
    let inherited = record.map(|record| cache.layer_folders(&record)).unwrap_or_default();
    let (mut budget, mut pushed) = (SizeBudget { limit: config.max_size, used: 0 }, Vec::new());
    for folder in layers.iter().rev() {
        let left_out = if inherited.contains(folder) { &[][..] } else { &RUNTIME_FILES };
        pushed
            .push(with_retries(|| push_layer(cache, &repository, folder, left_out, budget)).await?);
        budget.used += size_of(layer_of(folder));
    }
    repository.push_image(base.as_deref(), own_config(pins)?.as_ref(), &pushed).await?;
    Ok(cache.forget_pulled(&name)?)
}

async fn push_layer(
    cache: &Cache,
    repository: &Repository,
    folder: &Path,
    left_out: &[&str],
    budget: SizeBudget,
) -> registry::Result<Layer> {
    let note = layer_of(folder).join(PUSHED_AS);
    if let Some(earlier) =
        fs::read(&note).ok().and_then(|text| serde_json::from_slice::<Layer>(&text).ok())
        && earlier.blob.media_type == repository.layer_type
        && repository.has_blob(&earlier.blob).await?
    {
        return Ok(earlier);
    }
    let task = Task::PackLayer { left_out: left_out.iter().map(PathBuf::from).collect() };
    let mut helper = cache.start_helper(folder, task)?;
    let pipe = helper.stdout.take().ok_or(io::Error::from(ErrorKind::BrokenPipe))?;
    let tar = File::from(pipe.into_owned_fd()?);
    let copy = move |mut output: &mut dyn io::Write| {
        budget.copy(tar, &mut output).map_err(|error| match error {
            ImageError::Io(error) => error,
            other => io::Error::other(other),
        })
    };
    let (layer, _) = repository.push_layer(copy).await?;
    jail::stdout_or_error(helper.wait_with_output().await?)?;
    fs::write(note, serde_json::json!(layer).to_string()).ok();
    Ok(layer)
}
