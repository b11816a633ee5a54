//! What a sandbox does, whichever backend it is on.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

#[path = "../harness/mod.rs"]
mod harness;

mod folders;
mod images;
mod lifecycle;
mod ports;
mod processes;
mod steps;
