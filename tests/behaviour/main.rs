//! What a sandbox does, whichever backend it is on.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod builds;
mod capabilities;
mod commands;
mod dialogue;
mod dropped_links;
mod files;
mod folders;
mod images;
mod inherited_variables;
mod lifecycle;
mod output;
mod pause;
mod ports;
mod processes;
mod rock;
mod sessions;
mod shell_state;
mod snapshots;
mod steps;
