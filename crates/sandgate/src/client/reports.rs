//! `cost` and `latency`.

use anyhow::Result;
use reqwest::Method;

use super::{Gateway, table};

#[derive(clap::Args)]
pub(crate) struct Report {
    /// Of backend, key, user, experiment, image, label:NAME, day, hour and, for latency, operation
    #[arg(long, visible_alias = "by", value_name = "NAME,...")]
    group_by: Option<String>,
    /// Only this experiment
    #[arg(long)]
    experiment: Option<String>,
    /// A day such as 2027-01-31, in UTC, or a time such as 2027-01-31T09:00:00Z
    #[arg(long)]
    from: Option<String>,
    /// The first day or time that is left out
    #[arg(long)]
    to: Option<String>,
    /// Print CSV instead of a table
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    gateway: Gateway,
}

impl Report {
    pub(super) async fn cost(self) -> Result<()> {
        self.print(
            "cost",
            "experiment",
            &["sandboxes", "vcpu_seconds", "gib_seconds", "idle_share", "cost_usd"],
        )
        .await
    }

    pub(super) async fn latency(self) -> Result<()> {
        self.print(
            "latency",
            "backend,operation",
            &["count", "errors", "p50_ms", "p95_ms", "p99_ms"],
        )
        .await
    }

    async fn print(&self, report: &str, usual_groups: &str, figures: &[&str]) -> Result<()> {
        let group_by = self.group_by.as_deref().unwrap_or(usual_groups);
        let query = [
            ("group_by", Some(group_by)),
            ("experiment", self.experiment.as_deref()),
            ("from", self.from.as_deref()),
            ("to", self.to.as_deref()),
            ("format", self.csv.then_some("csv")),
        ];
        let request = self.gateway.request(Method::GET, &["usage", report]).query(&query);
        if self.csv {
            return table::write_out(self.gateway.send(request).await?.bytes().await?);
        }
        let columns = Vec::from_iter(
            group_by.split_terminator(',').map(str::trim).chain(figures.iter().copied()),
        );
        table::print(&self.gateway.call(request).await?["rows"], &columns, self.gateway.json)
    }
}
