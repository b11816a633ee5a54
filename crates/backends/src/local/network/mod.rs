//! A sandbox's way out to the internet.

use std::{path::Path, sync::Arc};

use super::{LocalConfig, jail::Jail};
use crate::BackendError;

pub(super) struct Network;

impl Network {
    pub(super) async fn new(_config: &LocalConfig, _jail: Arc<Jail>) -> Result<Self, BackendError> {
        Ok(Self)
    }

    /// What sandboxes that ask for a network must do without, each with its remedy.
    pub(super) fn limitations(&self) -> Vec<String> {
        vec!["sandboxes have loopback only".into()]
    }

    /// The text of `/etc/resolv.conf` in a sandbox that asks for a network.
    pub(super) fn resolv_conf(&self) -> String {
        String::new()
    }

    /// Connects the sandbox whose first process is `init`, for as long as that lives. Loopback is up,
    /// and no workload runs yet. `folder` is the sandbox's own, out of its sight, and is removed with it.
    pub(super) async fn attach(&self, _init: i32, _folder: &Path) -> Result<(), BackendError> {
        Ok(())
    }
}
