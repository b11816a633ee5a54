//! The backends, which provide the machines that sandboxes run on.
//!
//! A backend only manages machines and opens a byte stream to the sandbox agent, our own program in
//! each machine. The sandbox agent does all work inside a sandbox, so commands and files behave the
//! same on every backend.

mod backend;
pub mod e2b;
mod error;
mod http;
mod images;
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
pub use images::{Audience, CachedImage, Described, NewSnapshot, Saved};
pub use keyed_mutex::KeyedMutex;
pub use registry::{IDENTITY_TOKEN_USER, check_storage, delete_stored_image, download_file};

/// The sandbox agent, as a static executable for this architecture.
pub static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
