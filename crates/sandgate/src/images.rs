//! `sandgate images`.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use sandgate_backends::local::{import_image, remove_imported_image};
use sandgate_control::{ConfiguredBackend, Control, StartRequest};
use sandgate_model::{ByteSize, Image};
use tokio::sync::watch;

use crate::{
    client::{Gateway, build::Build, images},
    config::{Access, Options},
    storage::Storage,
};

#[derive(clap::Subcommand)]
pub(crate) enum Images {
    /// Build a Dockerfile through the gateway
    Build(Build),
    /// List images, templates and snapshots
    #[command(visible_alias = "ls")]
    List(Gateway),
    /// Remove images, templates or snapshots, or take back imports
    #[command(visible_alias = "rm")]
    Remove {
        /// A name or an id from the list
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        storage: Storage,
        #[command(flatten)]
        gateway: Gateway,
    },
    /// Remove cached build steps and pulled images that have not been used for a time
    Prune(images::Prune),
    /// Add the images of an OCI or `docker save` archive to the local backend
    Import {
        file: PathBuf,
        #[command(flatten)]
        storage: Storage,
    },
    /// Pull or build images ahead of a run, on every backend
    Prepare {
        /// One image a line; `#` begins a comment
        file: PathBuf,
        /// How many at once
        #[arg(long, short, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
        jobs: u16,
        /// The size of the sandboxes to come, for E2B, which builds an image for each size
        #[arg(long)]
        cpus: Option<f64>,
        /// Such as 8G
        #[arg(long)]
        memory: Option<ByteSize>,
        #[command(flatten)]
        options: Options,
    },
}

impl Images {
    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::Import { file, storage } => {
                let names = import_image(&storage.make_data_dir()?, &file).await?;
                names.iter().for_each(|name| println!("{name}"));
                Ok(())
            }
            Self::Build(build) => build.run().await,
            Self::List(gateway) => images::list(&gateway).await,
            Self::Prune(prune) => prune.run().await,
            Self::Remove { names, storage, gateway } => {
                let mut failures = Vec::new();
                for name in names {
                    // An import needs no gateway, so neither does taking it back.
                    if !remove_imported_image(&storage.data_dir()?, &name).await? {
                        let removed = images::remove(&gateway, &name).await;
                        failures.extend(removed.err().map(|error| format!("{error:#}")));
                    }
                }
                ensure!(failures.is_empty(), "{}", failures.join("; "));
                Ok(())
            }
            Self::Prepare { file, jobs, cpus, memory, options } => {
                let size = StartRequest { cpus, memory, ..StartRequest::default() };
                prepare_all(&file, jobs.into(), &size, &options).await
            }
        }
    }
}

async fn prepare_all(
    file: &Path,
    jobs: usize,
    size: &StartRequest,
    options: &Options,
) -> Result<()> {
    let list =
        fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let images = parse_list(&list);
    ensure!(!images.is_empty(), "{} lists no image", file.display());
    let (config, (store, _)) = (options.read_config()?, options.storage.open().await?);
    let control = config.control(&options.storage, store, Access::default()).await?;

    let backends = control.backends.all();
    let total = images.len() * backends.len();
    let pairs =
        images.iter().flat_map(|image| backends.iter().map(move |backend| (*image, backend)));
    let mut outcomes = stream::iter(pairs)
        .map(async |(image, backend)| {
            (image, backend, prepare(&control, backend, image, size).await)
        })
        .buffer_unordered(jobs)
        .zip(stream::iter(1..));
    let mut failures = 0;
    while let Some(((image, backend, outcome), number)) = outcomes.next().await {
        failures += usize::from(outcome.is_err());
        let outcome =
            outcome.map_or_else(|error| format!("failed: {error}"), |()| "ready".to_owned());
        println!("[{number}/{total}] {image} on {}: {outcome}", backend.name);
    }
    ensure!(failures == 0, "{failures} of {total} could not be prepared");
    Ok(())
}

async fn prepare(
    control: &Control,
    backend: &ConfiguredBackend,
    reference: &str,
    size: &StartRequest,
) -> sandgate_control::Result<()> {
    let (progress, mut messages) = watch::channel(String::new());
    let image = Image { reference: reference.to_owned(), ..Image::default() };
    let mut preparing =
        std::pin::pin!(control.planner.prepare_image(backend, image, size, &progress));
    loop {
        tokio::select! {
            outcome = &mut preparing => return outcome,
            Ok(()) = messages.changed() => eprintln!("{reference} on {}: {}", backend.name, *messages.borrow()),
        }
    }
}

fn parse_list(text: &str) -> BTreeSet<&str> {
    let lines = text.trim_start_matches('\u{feff}').split(['\r', '\n']);
    lines
        .filter_map(|line| line.split('#').next())
        .map(str::trim)
        .filter(|name| !name.is_empty())
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_may_come_from_any_editor() {
        let images = super::parse_list("\u{feff}a:1\r\n\r\n# tasks\r  b:2  # big\r\na:1");
        assert_eq!(Vec::from_iter(images), ["a:1", "b:2"]);
    }
}
