//! Which of the machine's user and group ids stand behind those in a sandbox.
//!
//! All sandboxes share one mapping, which lets them share the files of an image.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ids {
    /// The gateway is root. Ids from 0 up are these ranges, which no account on the machine uses.
    Shifted {
        users: Range,
        groups: Range,
        /// The gateway also has the ids of [`Range::UPPER`], as it does outside a user namespace.
        upper: bool,
    },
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

/// Sandboxes have the ids from 0 to 2^31, if the machine can spare that many.
const MOST_IDS: u32 = (1 << 31) + 1;
/// The kernel's limit on process ids.
const MOST_PIDS: u32 = 1 << 22;

impl Range {
    /// Continues the shifted ranges up to id 2^31. Its end is for [`Ids::namespace_owner`].
    pub const UPPER: Self = Self { first: 1 << 31, count: 0x7200_0000 };

    pub fn end(self) -> u32 {
        self.first.saturating_add(self.count)
    }
}

impl Ids {
    /// How many users and how many groups a sandbox has.
    pub fn counts(self) -> [u32; 2] {
        match self {
            Self::Shifted { upper: true, .. } => [MOST_IDS; 2],
            Self::Shifted { users, groups, .. } => [users.count, groups.count],
            Self::Subordinate { users, groups } => {
                [users, groups].map(|range| range.count.saturating_add(1))
            }
            Self::Single => [1; 2],
        }
    }

    /// A user that nobody else has, for the process `pid` to make a user namespace as.
    ///
    /// The kernel counts all that happens in a namespace, such as inotify watches and queued signals,
    /// against its owner's limits. With an owner each, sandboxes do not share those limits.
    pub fn namespace_owner(self, pid: u32) -> Option<u32> {
        matches!(self, Self::Shifted { upper: true, .. })
            .then(|| Range::UPPER.end() - MOST_PIDS + pid)
    }
}
