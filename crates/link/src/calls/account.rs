//! The sandbox's users.

use serde::{Deserialize, Serialize};

use super::call;

#[derive(Clone, Serialize, Deserialize)]
pub struct FindAccount {
    pub name: String,
    /// Adds it if it is missing, with a home and the right to `sudo`. Where the agent is not root, or
    /// the files are read-only, the sandbox's own user stands in for it.
    pub provide: bool,
}
call!(FindAccount, "/accounts/find" => FoundAccount);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FoundAccount {
    /// What other calls take as their `user`. `None` is the sandbox's own.
    pub user: Option<String>,
    pub home: String,
}
