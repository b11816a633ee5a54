//! Who is calling: API keys, and the tokens that open one sandbox.

mod keys;
mod tokens;

pub use keys::{Caller, Keys, create_key};
pub use tokens::{Grant, Ticket, Tokens};
