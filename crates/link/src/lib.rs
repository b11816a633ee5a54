//! The messages between the gateway and the agent in a sandbox, and the gateway's client for them.

pub mod blocking;
pub mod calls;
mod client;
mod connection;
pub mod records;
mod refusal;
pub mod unix;
pub mod websocket;
pub mod wire;

pub use client::{Link, LinkError};
pub use refusal::{Refusal, RefusalKind};
pub use wire::Payload;
