//! The gateway itself: access, input, reports, documents and the process.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

#[path = "../harness/mod.rs"]
mod harness;

mod access;
mod command_line;
mod input;
mod openapi;
mod placement;
mod process;
mod reports;
mod tokens;
