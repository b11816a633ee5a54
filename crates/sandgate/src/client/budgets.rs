//! `budgets`.

use anyhow::Result;
use reqwest::Method;
use serde::Serialize;
use serde_json::Value;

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
    /// Show the budgets, as with no command
    List,
    /// Make a budget, or change the parts that are given. A new one without --key, --user and --experiment covers everything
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
    /// When the count begins again [default: total]
    #[arg(long, value_parser = ["total", "day", "month"])]
    period: Option<String>,
    /// Only the sandboxes of the key with this name
    #[arg(long)]
    key: Option<String>,
    /// Only this user's sandboxes
    #[arg(long)]
    user: Option<String>,
    /// Only this experiment's sandboxes
    #[arg(long)]
    experiment: Option<String>,
}

impl Budget {
    /// Fills unset fields from the existing budget. Otherwise setting only a new limit would make
    /// the budget cover everything.
    fn merged_with(&self, budgets: &Value) -> Result<Value> {
        let known =
            budgets.as_array().into_iter().flatten().find(|known| known["name"] == self.name);
        let mut fields = serde_json::to_value(self)?;
        for (name, value) in fields.as_object_mut().into_iter().flatten() {
            if let Some(known) = known.filter(|_| value.is_null()) {
                *value = known[name].clone();
            }
        }
        Ok(fields)
    }
}

impl Budgets {
    pub(super) async fn run(self) -> Result<()> {
        let gateway = &self.gateway;
        let list = async || {
            anyhow::Ok(
                gateway.call(gateway.request(Method::GET, &["budgets"])).await?["budgets"].take(),
            )
        };
        match &self.change {
            None | Some(Change::List) => {}
            Some(Change::Set(budget)) => {
                let request = gateway.request(Method::PUT, &["budgets", &budget.name]);
                gateway.send(request.json(&budget.merged_with(&list().await?)?)).await?;
            }
            Some(Change::Delete { name }) => {
                gateway.send(gateway.request(Method::DELETE, &["budgets", name])).await?;
            }
        }
        table::print(&list().await?, &COLUMNS, gateway.json)
    }
}
