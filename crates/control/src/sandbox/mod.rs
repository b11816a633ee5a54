//! Work inside a running sandbox: commands, files, processes and ports, all through a [`Handle`].

mod access;
mod commands;
mod files;
mod handle;
mod ports;
mod processes;

pub use access::Sandboxes;
pub use commands::{Command, SessionCommand};
pub(crate) use handle::Client;
pub use handle::{Handle, Upload};
pub use ports::Port;
