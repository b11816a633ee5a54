//! `images list`, `images remove` and `images prune`.

use anyhow::Result;
use jiff::{Span, SpanRelativeTo};
use reqwest::Method;
use serde_json::{Value, json};

use super::{Gateway, table};

const COLUMNS: [&str; 7] = ["name", "kind", "id", "owner", "size", "last_used_at", "in_use"];
const SHORT_ID_DIGITS: usize = 12;

#[derive(clap::Args)]
pub(crate) struct Prune {
    /// Such as 30m, 12h or 7d
    #[arg(long, default_value = "1d", value_name = "TIME", value_parser = seconds)]
    unused_for: u64,
    /// Also remove built images, templates and snapshots, which cannot be fetched again
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    gateway: Gateway,
}

impl Prune {
    pub(crate) async fn run(self) -> Result<()> {
        let request = self.gateway.request(Method::POST, &["images", "prune"]);
        let request = request.json(&json!({"unused_for_s": self.unused_for, "all": self.all}));
        print(self.gateway.call(request).await?, "removed from the build cache", self.gateway.json)
    }
}

pub(crate) async fn list(gateway: &Gateway) -> Result<()> {
    print(
        gateway.call(gateway.request(Method::GET, &["images"])).await?,
        "build cache",
        gateway.json,
    )
}

pub(crate) async fn remove(gateway: &Gateway, name: &str) -> Result<()> {
    // These two would select the routes of the same names.
    let name = if ["build", "prune"].contains(&name) { &format!("{name}:latest") } else { name };
    gateway.call(gateway.request(Method::DELETE, &["images", name])).await.map(drop)
}

fn print(mut reply: Value, cache_title: &str, json: bool) -> Result<()> {
    if json {
        return table::print(&reply, &[], true);
    }
    for image in reply["images"].as_array_mut().into_iter().flatten() {
        let id = image["id"].as_str().unwrap_or_default().trim_start_matches("sha256:");
        (image["id"], image["size"]) =
            (json!(format!("{id:.SHORT_ID_DIGITS$}")), size(&image["size_bytes"]));
    }
    table::print(&reply["images"], &COLUMNS, false)?;
    let cache = &reply["build_cache"];
    let size = size(&cache["size_bytes"]);
    table::write_out(format!(
        "{cache_title}: {} steps, {}\n",
        cache["steps"],
        size.as_str().unwrap_or_default()
    ))
}

fn size(bytes: &Value) -> Value {
    json!(bytes.as_f64().map(|bytes| format!("{:.1} MiB", bytes / f64::from(1 << 20))))
}

fn seconds(text: &str) -> Result<u64> {
    let span: Span = if text == "0" { Span::new() } else { text.parse()? };
    Ok(span.to_duration(SpanRelativeTo::days_are_24_hours())?.as_secs().try_into()?)
}
