//! The gateway itself: access, input, reports, documents and the process.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod access;
mod bench;
mod builds;
mod command_line;
mod e2b_forks;
mod examples;
mod images;
mod input;
mod limits;
mod newer_records;
mod openapi;
mod placement;
mod process;
mod quotas;
mod repeats;
mod replies;
mod reports;
mod routes;
mod secrets;
mod tenants;
mod tls;
mod tokens;
