//! `sandgate copy-agent`, with which the gateway's image supplies the sandbox agent to pods that
//! have no shell.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result};

pub(crate) fn copy_to(path: &Path) -> Result<()> {
    fs::write(path, sandgate_backends::AGENT)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)))
        .with_context(|| format!("cannot write {}", path.display()))
}
