//! The operator's rules for starts, as pure functions: image aliases, routing and caps.

mod aliases;
mod capacity;
mod routing;

pub use aliases::{ImageAliases, in_full};
pub use capacity::{Capacity, Caps, KeyLimits, POOL_OWNER, QueueGroup, Tally, queue_groups};
pub use routing::{Policy, Routing, RoutingQuery};
