//! Where sandboxes run.
//!
//! A backend only manages machines and opens a byte stream to the agent in each. All work inside a
//! sandbox is the agent's, which is why commands and files behave alike everywhere.

mod backend;
pub mod e2b;
mod error;
mod http;
mod keyed_mutex;
pub mod kubernetes;
pub mod local;
mod registry;

use backend::MACHINE_OUT_OF_MEMORY;
pub use backend::{
    Backend, Capabilities, Connection, Context, Created, Health, Launch, Machine, Progress, Source,
    Stream,
};
pub use error::{BackendError, ErrorKind};
pub use keyed_mutex::KeyedMutex;

/// The agent, as one static executable for this architecture.
pub static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
