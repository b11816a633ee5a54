//! `sandgate database`.

use anyhow::Result;

use crate::storage::Storage;

pub(crate) const IS_A_COPY: &str = "this database is a copy, so the original's sandboxes are left alone; \
    only if the original is gone for good, run `sandgate database claim` and restart the gateway";

#[derive(clap::Subcommand)]
pub(crate) enum Database {
    /// Say that this database is the restored or moved original. Its gateways then serve the original's
    /// sandboxes, and remove those that it has no record of
    Claim {
        #[command(flatten)]
        storage: Storage,
    },
}

impl Database {
    pub(crate) async fn run(self) -> Result<()> {
        let Self::Claim { storage } = self;
        let (store, name) = storage.open().await?;
        if store.claim_deployment().await? {
            println!("{name} now takes the place of its original. Restart its gateways.");
        } else {
            println!("{name} is the original already.");
        }
        Ok(())
    }
}
