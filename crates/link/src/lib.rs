//! The messages between the gateway and the agent in a sandbox, and the gateway's client for them.

pub mod calls;
mod refusal;

pub use refusal::{Refusal, RefusalKind};
