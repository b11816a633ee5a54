//! The local backend under each kind of user, and in unusual places. Needs root: `.ci/local` runs it.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

#[macro_use]
mod checks;

mod as_root;
