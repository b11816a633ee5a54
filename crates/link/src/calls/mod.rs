//! Every call that the agent answers, each with its reply.

mod command;
mod file;
mod sandbox;
mod session;

pub use command::*;
pub use file::*;
pub use sandbox::*;
use serde::{Serialize, de::DeserializeOwned};
pub use session::*;

pub type Env = std::collections::BTreeMap<String, String>;

pub trait Call: Serialize + DeserializeOwned + Send + Sync {
    const PATH: &'static str;
    type Reply: Serialize + DeserializeOwned + Send;
}

macro_rules! call {
    ($call:ty, $path:literal => $reply:ty) => {
        impl $crate::calls::Call for $call {
            const PATH: &'static str = $path;
            type Reply = $reply;
        }
    };
}
use call;
