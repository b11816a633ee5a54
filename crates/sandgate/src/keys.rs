//! `sandgate keys`, which works on the database, so it needs no key itself.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::{client::table, storage::Storage};

#[derive(clap::Subcommand)]
pub(crate) enum Keys {
    /// Make a key and print it. From then on, every call needs one
    Create {
        /// Shown in reports, and the owner of what the key starts
        name: String,
        /// Let it see and manage everything
        #[arg(long)]
        admin: bool,
        #[command(flatten)]
        storage: Storage,
    },
    /// List the keys, without their secrets
    List {
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        storage: Storage,
    },
    /// Withdraw a key. A new key of the same name takes over its sandboxes
    Revoke {
        name: String,
        #[command(flatten)]
        storage: Storage,
    },
}

impl Keys {
    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::Create { name, admin, storage } => {
                let (store, database) = storage.open().await?;
                println!("{}", sandgate_control::create_key(&store, &name, admin).await?);
                eprintln!(
                    "Within a second or two, this key works on gateways whose database is {database}"
                );
            }
            Self::List { json, storage } => {
                let keys = storage.open().await?.0.keys().await?.into_iter().map(|key| {
                    json!({"name": key.name, "admin": key.admin, "created_at": key.created_at, "revoked_at": key.revoked_at})
                });
                table::print(
                    &keys.collect(),
                    &["name", "admin", "created_at", "revoked_at"],
                    json,
                )?;
            }
            Self::Revoke { name, storage } => {
                let (store, _) = storage.open().await?;
                ensure!(
                    store.revoke_key(&name, jiff::Timestamp::now()).await?,
                    "no key in use is named `{name}`"
                );
            }
        }
        Ok(())
    }
}
