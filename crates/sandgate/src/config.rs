//! The configuration file, and the [`Control`] that it describes.

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, anyhow, bail};
use sandgate_control::{BuildSettings, Control, PoolConfig, Settings, Setup};
use sandgate_model::{
    StorageRegistry,
    scheduling::{ImageAliases, KeyLimits, Routing},
};
use sandgate_store::Store;
use serde::Deserialize;

use crate::{
    backends::{BackendConfig, Kind},
    registries::{RegistryConfig, load_logins},
    storage::Storage,
};

/// What every command that works on the backends takes.
#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    pub(crate) storage: Storage,
    /// A TOML file with backends, images and limits
    #[arg(long, env = "SANDGATE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Use only the configured backends of this kind, or one with default settings
    #[arg(long, env = "SANDGATE_BACKEND", value_name = "KIND")]
    backend: Option<Kind>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    backends: BTreeMap<String, BackendConfig>,
    routing: Routing,
    pub(crate) keys: KeyLimits,
    pools: Vec<PoolConfig>,
    pub(crate) images: ImageAliases,
    registries: BTreeMap<String, RegistryConfig>,
    docker_config: Option<PathBuf>,
    docker_config_keys: Option<Vec<String>>,
    pub(crate) storage: Option<StorageRegistry>,
    builds: BuildSettings,
    sandboxes: Settings,
    pub(crate) limits: sandgate_api::Limits,
    pub(crate) rock: Arc<sandgate_api::RockConfig>,
    pub(crate) e2b: sandgate_api::E2bConfig,
}

/// The settings for authentication.
#[derive(Default)]
pub(crate) struct Access {
    pub(crate) admin_key: Option<String>,
    pub(crate) always_need_key: bool,
    pub(crate) token_secret: String,
}

impl Options {
    pub(crate) fn read_config(&self) -> Result<Config> {
        let mut config = match &self.config {
            None => Config::default(),
            Some(file) => {
                let context = || format!("cannot use the configuration {}", file.display());
                parse(&fs::read_to_string(file).with_context(context)?).with_context(context)?
            }
        };
        let or_default = |backends: &mut BTreeMap<_, _>| {
            if backends.is_empty() {
                let kind = self.backend.unwrap_or(Kind::Local);
                backends.insert(kind.name().to_owned(), BackendConfig::default_for(kind)?);
            }
            anyhow::Ok(())
        };
        or_default(&mut config.backends)?;
        config.check()?;
        let (file, keys) = (config.docker_config.as_deref(), config.docker_config_keys.as_deref());
        config.images.set_logins(load_logins(&config.registries, file, keys)?);
        if let Some(storage) = &mut config.storage {
            storage.login =
                config.images.logins().iter().find(|it| it.registry == storage.host()).cloned();
        }
        config.backends.retain(|_, backend| self.backend.is_none_or(|kind| kind == backend.kind()));
        or_default(&mut config.backends)?;
        Ok(config)
    }
}

impl Config {
    fn check(&self) -> Result<()> {
        let routed = self.routing.backends().map(|name| ("[routing]", name));
        let mut named = routed.chain(self.pools.iter().map(|pool| ("[[pools]]", &pool.backend)));
        if let Some((table, unknown)) = named.find(|(_, name)| !self.backends.contains_key(*name)) {
            bail!("{table} names `{unknown}`, but there is no [backends.{unknown}]");
        }
        self.sandboxes.check().context("[sandboxes]")?;
        self.builds.check().context("[builds]")?;
        self.limits.check().context("[limits]")
    }

    /// For each backend, a configuration with that backend and its pools alone.
    pub(crate) fn split_by_backend(self) -> impl Iterator<Item = (String, Self)> {
        let Self { backends, pools, images, sandboxes, storage, .. } = self;
        backends.into_iter().map(move |(name, backend)| {
            let (backends, images, sandboxes) =
                ([(name.clone(), backend)].into(), images.clone(), sandboxes.clone());
            let pools = pools.iter().filter(|pool| pool.backend == name).cloned().collect();
            (
                name,
                Self {
                    backends,
                    pools,
                    images,
                    sandboxes,
                    storage: storage.clone(),
                    ..Self::default()
                },
            )
        })
    }

    pub(crate) async fn control(
        &self,
        storage: &Storage,
        store: Store,
        access: Access,
    ) -> Result<Arc<Control>> {
        let deployment = store.deployment().await?;
        // A gateway without local sandboxes writes no file, so it can run on a read-only disk.
        let has_local = self.backends.values().any(|backend| backend.kind() == Kind::Local);
        let node = has_local.then(|| storage.node()).transpose()?;

        let mut backends = Vec::from_iter(&self.backends);
        let place = |name: &String| self.routing.order.iter().position(|listed| listed == name);
        backends.sort_by_key(|(name, _)| place(name).unwrap_or(usize::MAX));
        let (mut configured, registry) = (Vec::new(), self.storage.clone().map(Arc::new));
        for (name, backend) in backends {
            let context = sandgate_backends::Context {
                name: name.clone(),
                deployment: deployment.id.clone(),
                data_dir: storage.data_dir()?,
                storage: registry.clone(),
                logins: self.images.logins().into(),
            };
            configured.push(
                backend
                    .connect(context)
                    .await
                    .with_context(|| format!("cannot use the backend `{name}`"))?,
            );
        }

        let (settings, images) = (self.sandboxes.clone(), self.images.clone());
        let Access { admin_key, always_need_key, token_secret } = access;
        let setup = Setup {
            store,
            deployment,
            backends: configured,
            routing: self.routing.clone(),
            key_limits: self.keys.clone(),
            pools: self.pools.clone(),
            sdk_default_sizes: sandgate_api::SDK_DEFAULT_SIZES.into(),
            settings,
            builds: self.builds.clone(),
            images,
            storage: registry,
            node,
            admin_key,
            always_need_key,
            token_secret,
        };
        Ok(Arc::new(Control::new(setup).await?))
    }
}

/// An error gives the line's number and not its text, which may hold a password.
fn parse(text: &str) -> Result<Config> {
    toml::from_str(text).map_err(|mut error| {
        let before = text.bytes().take(error.span().unwrap_or_default().start);
        let line = before.filter(|byte| *byte == b'\n').count() + 1;
        error.set_input(None);
        let cause = error.to_string().trim().replace('\n', " ");
        anyhow!("line {line}: {cause}")
    })
}
