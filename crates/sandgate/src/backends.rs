//! The one place that knows every kind of backend.

use anyhow::{Context as _, Result};
use sandgate_backends::{
    Backend, Context,
    e2b::{E2bBackend, E2bConfig},
    kubernetes::{KubernetesBackend, KubernetesConfig},
    local::{LocalBackend, LocalConfig},
};
use sandgate_control::ConfiguredBackend;
use sandgate_model::{Price, SandboxId};
use serde::Deserialize;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, clap::ValueEnum, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Kind {
    Local,
    Kubernetes,
    E2b,
}

/// A `[backends.NAME]` table.
#[derive(Deserialize)]
#[serde(try_from = "Table")]
pub(crate) struct BackendConfig {
    kind: Kind,
    price: Option<Price>,
    max_sandboxes: Option<u32>,
    kind_config: KindConfig,
    /// The table that `kind_config` was parsed from.
    settings: toml::Table,
}

enum KindConfig {
    Local(LocalConfig),
    Kubernetes(Box<KubernetesConfig>),
    E2b(E2bConfig),
}

/// Read in two steps, since serde cannot both flatten a table and refuse its unknown keys.
#[derive(Deserialize)]
struct Table {
    kind: Kind,
    price: Option<Price>,
    max_sandboxes: Option<u32>,
    #[serde(flatten)]
    kind_config: toml::Table,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        self.into()
    }
}

impl TryFrom<Table> for BackendConfig {
    type Error = String;

    fn try_from(
        Table { kind, price, max_sandboxes, kind_config }: Table,
    ) -> Result<Self, Self::Error> {
        let settings = kind_config.clone();
        let kind_config = match kind {
            Kind::Local => kind_config.try_into().map(KindConfig::Local),
            Kind::Kubernetes => kind_config.try_into().map(KindConfig::Kubernetes),
            Kind::E2b => kind_config.try_into().map(KindConfig::E2b),
        };
        let kind_config =
            kind_config.map_err(|error| match error.message().starts_with("unknown field") {
                true => format!(
                    "{}; any backend also takes `kind`, `price` and `max_sandboxes`",
                    error.to_string().trim()
                ),
                false => error.to_string(),
            })?;
        Ok(Self { kind, price, max_sandboxes, kind_config, settings })
    }
}

impl BackendConfig {
    pub(crate) fn default_for(kind: Kind) -> Result<Self> {
        let table =
            Table { kind, price: None, max_sandboxes: None, kind_config: toml::Table::new() };
        table.try_into().map_err(anyhow::Error::msg)
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) async fn connect(&self, context: Context) -> Result<ConfiguredBackend> {
        let name = context.name.clone();
        // The name is used in labels and file names, so it must follow the rules for ids.
        name.parse::<SandboxId>().context("its name will not do")?;
        let (backend, list_price): (Box<dyn Backend>, _) = match &self.kind_config {
            KindConfig::Local(config) => {
                (Box::new(LocalBackend::new(config.clone(), context).await?), Price::SELF_HOSTED)
            }
            KindConfig::Kubernetes(config) => (
                Box::new(KubernetesBackend::new(*config.clone(), context).await?),
                Price::SELF_HOSTED,
            ),
            KindConfig::E2b(config) => {
                (Box::new(E2bBackend::new(config.clone(), &context)?), Price::E2B)
            }
        };
        let price = self.price.unwrap_or(list_price);
        let mut configured =
            ConfiguredBackend::new(name, self.kind.name(), price, &self.settings, backend);
        configured.paid = match self.kind {
            Kind::Local | Kind::Kubernetes => false,
            Kind::E2b => true,
        };
        configured.max_sandboxes = self.max_sandboxes;
        Ok(configured)
    }
}
