//! The sandbox's default user and working directory, against which a call's user and paths are resolved.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use sandgate_link::Refusal;

use crate::account::Account;

pub(crate) struct Workspace {
    user: Arc<Account>,
    working_dir: PathBuf,
}

impl Workspace {
    pub(crate) fn new(user: Account) -> Self {
        let working_dir = std::env::current_dir().unwrap_or_else(|_| "/".into());
        Self { user: Arc::new(user), working_dir }
    }

    /// Returns the named user, or the sandbox's default user for `None`.
    pub(crate) fn account(&self, user: Option<&str>) -> Result<Arc<Account>, Refusal> {
        user.map_or_else(|| Ok(self.user.clone()), |user| Account::look_up(user).map(Arc::new))
    }

    /// Resolves a relative path against the working directory.
    pub(crate) fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.working_dir.join(path)
    }

    /// Returns the directory in which a command starts. The default becomes `/` if the working
    /// directory has been removed.
    pub(crate) fn start_dir(&self, cwd: Option<&str>) -> PathBuf {
        match cwd {
            Some(cwd) => self.path(cwd),
            None if self.working_dir.is_dir() => self.working_dir.clone(),
            None => "/".into(),
        }
    }
}
