//! How the user and group ids in a sandbox map to ids on the machine.
//!
//! All sandboxes use the same mapping, which lets them share the files of an image.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ids {
    /// The gateway is root. Sandbox ids from 0 up map to these ranges, which no account on the
    /// machine uses.
    Shifted {
        users: Range,
        groups: Range,
        /// Whether the gateway also has the ids of [`Range::UPPER`], as it does outside a user
        /// namespace.
        upper: bool,
    },
    /// The sandbox's root maps to the gateway's user, and ids from 1 up map to that user's
    /// subordinate ids.
    Subordinate { users: Range, groups: Range },
    /// The sandbox's root maps to the gateway's user, and there are no other ids.
    Single,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub first: u32,
    pub count: u32,
}

/// Sandboxes have the ids from 0 to 2^31, if the machine can spare that many.
const MAX_IDS: u32 = (1 << 31) + 1;
/// The kernel's limit on process ids.
const MAX_PIDS: u32 = 1 << 22;

impl Range {
    /// Extends the shifted ranges up to sandbox id 2^31. The last ids of this range are reserved
    /// for [`Ids::namespace_owner`].
    pub const UPPER: Self = Self { first: 1 << 31, count: 0x7200_0000 };

    pub fn end(self) -> u32 {
        self.first.saturating_add(self.count)
    }
}

impl Ids {
    /// How many users and how many groups a sandbox has.
    pub fn counts(self) -> [u32; 2] {
        match self {
            Self::Shifted { upper: true, .. } => [MAX_IDS; 2],
            Self::Shifted { users, groups, .. } => [users.count, groups.count],
            Self::Subordinate { users, groups } => {
                [users, groups].map(|range| range.count.saturating_add(1))
            }
            Self::Single => [1; 2],
        }
    }

    /// Returns an otherwise unused user id, as which the process `pid` should create its user
    /// namespace.
    ///
    /// The kernel counts what a namespace uses, such as inotify watches and queued signals, against
    /// its owner's limits. Sandboxes with different owners do not share those limits.
    pub fn namespace_owner(self, pid: u32) -> Option<u32> {
        matches!(self, Self::Shifted { upper: true, .. })
            .then(|| Range::UPPER.end() - MAX_PIDS + pid)
    }
}
