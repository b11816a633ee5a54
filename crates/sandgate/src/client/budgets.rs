//! `budgets`.

use anyhow::Result;
use reqwest::Method;
use serde::Serialize;

use super::{Gateway, table};

const COLUMNS: [&str; 9] = [
    "name",
    "period",
    "key",
    "user",
    "experiment",
    "limit_usd",
    "spent_usd",
    "reserved_usd",
    "left_usd",
];

#[derive(clap::Args)]
pub(crate) struct Budgets {
    #[command(subcommand)]
    change: Option<Change>,
    #[command(flatten)]
    gateway: Gateway,
}

#[derive(clap::Subcommand)]
enum Change {
    /// Make or replace a budget. Without --key, --user and --experiment it covers everything
    Set(Budget),
    /// Remove a budget
    Delete { name: String },
}

#[derive(clap::Args, Serialize)]
struct Budget {
    #[serde(skip)]
    name: String,
    /// In dollars
    #[arg(long = "limit", value_name = "USD")]
    limit_usd: f64,
    #[arg(long, default_value = "total", value_parser = ["total", "day", "month"])]
    period: String,
    /// The name of a key
    #[arg(long)]
    key: Option<String>,
    #[arg(long)]
    user: Option<String>,
    #[arg(long)]
    experiment: Option<String>,
}

impl Budgets {
    pub(super) async fn run(self) -> Result<()> {
        let gateway = &self.gateway;
        if let Some(change) = &self.change {
            let request = match change {
                Change::Set(budget) => {
                    gateway.request(Method::PUT, &["budgets", &budget.name]).json(budget)
                }
                Change::Delete { name } => gateway.request(Method::DELETE, &["budgets", name]),
            };
            gateway.send(request).await?;
        }
        let listed = gateway.call(gateway.request(Method::GET, &["budgets"])).await?;
        table::print(&listed["budgets"], &COLUMNS, gateway.json)
    }
}
