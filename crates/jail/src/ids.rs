//! Which of the machine's user and group ids stand behind those in a sandbox.
//!
//! All sandboxes share one mapping, which lets them share the files of an image.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ids {
    /// The gateway is root. Ids from 0 up are these ranges, which no account on the machine uses.
    Shifted { users: Range, groups: Range },
    /// Root is the gateway's user, and ids from 1 up are that user's subordinate ids.
    Subordinate { users: Range, groups: Range },
    /// Root is the gateway's user, and there is no other id.
    Single,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub first: u32,
    pub count: u32,
}
