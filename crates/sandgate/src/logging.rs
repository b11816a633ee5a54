//! Logs, on standard error.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

/// The database's notices and the libraries' chatter are left out unless `RUST_LOG` asks for them.
const DEFAULT_FILTER: &str = "warn,sandgate=info";

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

pub(crate) fn start(format: Format) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| DEFAULT_FILTER.into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    match format {
        Format::Text => logs.with_ansi(io::stderr().is_terminal()).with_target(false).init(),
        Format::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
}
