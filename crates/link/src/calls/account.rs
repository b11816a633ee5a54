//! The sandbox's users.

use serde::{Deserialize, Serialize};

use super::call;

#[derive(Clone, Serialize, Deserialize)]
pub struct FindAccount {
    pub name: String,
    /// Whether to add the user if it is missing, with a home folder and the right to use `sudo`. If
    /// the agent is not root or the files are read-only, the sandbox's default user is returned
    /// instead.
    pub provide: bool,
}
call!(FindAccount, "/accounts/find" => FoundAccount);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FoundAccount {
    /// The value to pass as `user` in other calls. `None` means the sandbox's default user.
    pub user: Option<String>,
    pub home: String,
}
