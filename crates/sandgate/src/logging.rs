//! Logs, on standard error, and traces, if there is a collector to send them to.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tracing_subscriber::{EnvFilter, prelude::*};

/// Libraries log only warnings and errors unless `RUST_LOG` says otherwise.
const DEFAULT_FILTER: &str = "warn,sandgate=info";

#[derive(clap::Args)]
pub(crate) struct Logging {
    /// RUST_LOG sets the level
    #[arg(long, env = "SANDGATE_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    log_format: Format,
    /// Send a trace of each request to this OTLP/HTTP collector, such as http://localhost:4318
    #[arg(long, env = "SANDGATE_OTLP_ENDPOINT", value_name = "URL")]
    otlp_endpoint: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

/// Flushes the remaining traces when dropped.
pub(crate) struct Traces(Option<SdkTracerProvider>);

impl Logging {
    pub(crate) fn start(&self) -> Result<Traces> {
        let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr);
        let lines = match self.log_format {
            Format::Text => lines.with_ansi(io::stderr().is_terminal()).with_target(false).boxed(),
            Format::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| DEFAULT_FILTER.into());
        let provider = self.otlp_endpoint.as_deref().map(collector).transpose()?;
        let traces = provider.as_ref().map(|provider| {
            let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("sandgate"));
            layer.with_filter(EnvFilter::new(DEFAULT_FILTER))
        });
        tracing_subscriber::registry().with(lines.with_filter(filter)).with(traces).init();
        Ok(Traces(provider))
    }
}

fn collector(endpoint: &str) -> Result<SdkTracerProvider> {
    let base = endpoint.trim().trim_end_matches('/').trim_end_matches("/v1/traces");
    let exporter =
        SpanExporter::builder().with_http().with_endpoint(format!("{base}/v1/traces")).build();
    Ok(SdkTracerProvider::builder()
        .with_batch_exporter(exporter.context("cannot use --otlp-endpoint")?)
        .with_resource(Resource::builder().with_service_name("sandgate").build())
        .build())
}

impl Drop for Traces {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.take().map(|provider| provider.shutdown()) {
            tracing::warn!(%error, "the last traces were not sent");
        }
    }
}
