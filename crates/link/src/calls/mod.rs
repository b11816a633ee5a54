//! Every call that the agent answers, each with its reply.

mod account;
mod command;
mod env;
mod file;
mod folder;
mod layer;
mod port;
mod process;
mod sandbox;
mod session;
mod statistics;
mod step;

pub use account::*;
pub use command::*;
pub use env::*;
pub use file::*;
pub use folder::*;
pub use layer::*;
pub use port::*;
pub use process::*;
pub use sandbox::*;
use serde::{Serialize, de::DeserializeOwned};
pub use session::*;
pub use statistics::*;
pub use step::*;

pub trait Call: Serialize + DeserializeOwned + Send + Sync {
    const PATH: &'static str;
    type Reply: Serialize + DeserializeOwned + Send;

    /// The longest reply that the gateway will read. Replies are bounded because a workload can
    /// replace the agent.
    fn reply_limit(&self) -> usize {
        16 << 20
    }
}

macro_rules! call {
    ($call:ty, $path:literal => $reply:ty $(, at most $limit:expr)?) => {
        impl $crate::calls::Call for $call {
            const PATH: &'static str = $path;
            type Reply = $reply;

            $(fn reply_limit(&self) -> usize {
                let limit: fn(&Self) -> usize = $limit;
                limit(self)
            })?
        }
    };
}
use call;
