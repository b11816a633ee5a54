//! Who is calling: API keys, and the tokens that open one sandbox.

mod keys;
mod sealer;
mod tokens;

pub use keys::{Caller, Keys, create_key};
pub(crate) use sealer::Sealer;
pub use tokens::{Grant, Ticket, Tokens};
