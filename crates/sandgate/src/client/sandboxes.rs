//! `start`, `ls`, `exec` and `stop`.

use std::{
    convert::Infallible,
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Gateway, table};

const PROGRESS_EVERY: Duration = Duration::from_secs(1);
const COLUMNS: [&str; 8] =
    ["id", "state", "end_reason", "backend", "image", "experiment", "created_at", "cost_usd"];

#[derive(clap::Args, Serialize)]
pub(crate) struct Start {
    /// An OCI image, or `host` on the local backend
    image: String,
    /// Such as 0.5 or 4
    #[arg(long)]
    cpus: Option<f64>,
    /// Such as 512M or 8G
    #[arg(long)]
    memory: Option<String>,
    /// Pin the backend of this name
    #[arg(long)]
    backend: Option<String>,
    /// Groups it with others in reports and budgets
    #[arg(long)]
    experiment: Option<String>,
    #[command(flatten)]
    #[serde(skip)]
    gateway: Gateway,
}

#[derive(clap::Args)]
pub(crate) struct Ls {
    /// Those that have ended too
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    gateway: Gateway,
}

#[derive(clap::Args, Serialize)]
struct Selection {
    /// Only those of this experiment
    #[arg(long)]
    experiment: Option<String>,
    /// Only those with this label
    #[arg(long, value_name = "NAME=VALUE")]
    label: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Exec {
    /// The sandbox, as `start` printed it
    id: String,
    /// One string for the shell, or a program and its arguments. It gets no standard input
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
    /// Run it in the shell of this name, which keeps its state
    #[arg(long)]
    session: Option<String>,
    /// Then all that it started is killed [default: 1200]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
    #[command(flatten)]
    gateway: Gateway,
}

#[derive(clap::Args)]
pub(crate) struct Stop {
    /// The sandboxes, unless --experiment or --label selects them
    #[arg(required_unless_present = "Selection", conflicts_with = "Selection")]
    ids: Vec<String>,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    gateway: Gateway,
}

impl Start {
    pub(super) async fn run(self) -> Result<()> {
        let gateway = &self.gateway;
        let sandbox = tokio::select! {
            started = gateway.call(gateway.request(Method::POST, &["sandboxes"]).json(&self)) => started?,
            never = self.show_progress() => match never {},
        };
        match sandbox["id"].as_str() {
            Some(id) if !gateway.json => println!("{id}"),
            _ => println!("{sandbox:#}"),
        }
        Ok(())
    }

    async fn show_progress(&self) -> Infallible {
        let mut shown = None;
        loop {
            sleep(PROGRESS_EVERY).await;
            if let Some(news) = self.progress().await.filter(|news| Some(news) != shown.as_ref()) {
                eprintln!("{}", table::printable(&news));
                shown = Some(news);
            }
        }
    }

    /// The progress of the newest pending start of the same image. This start's id is not known
    /// until it finishes, but starts of one image share a pull.
    async fn progress(&self) -> Option<String> {
        let gateway = &self.gateway;
        let filter = [("state", "queued,starting"), ("image", self.image.trim()), ("limit", "1")];
        let pending =
            gateway.call(gateway.request(Method::GET, &["sandboxes"]).query(&filter)).await.ok()?;
        let path = ["sandboxes", pending["sandboxes"][0]["id"].as_str()?];
        let sandbox = gateway.call(gateway.request(Method::GET, &path)).await.ok()?;
        let lead = if sandbox["state"] == "queued" { "queued, since " } else { "" };
        Some(format!("{lead}{}", sandbox["detail"].as_str()?))
    }
}

impl Ls {
    pub(super) async fn run(self) -> Result<()> {
        let state = (!self.all).then_some("queued,starting,running,paused");
        let Selection { experiment, label } = &self.selection;
        let filter =
            [("state", state), ("experiment", experiment.as_deref()), ("label", label.as_deref())];
        table::print(&self.gateway.sandboxes(&filter).await?.into(), &COLUMNS, self.gateway.json)
    }
}

impl Exec {
    /// Exits with 125 if sandgate itself fails, so that a script can tell that from the command failing.
    pub(super) async fn run(self) -> ExitCode {
        self.execute()
            .await
            .unwrap_or_else(|error| {
                eprintln!("error: {error:#}");
                125
            })
            .into()
    }

    async fn execute(&self) -> Result<u8> {
        let command = match (&self.command[..], &self.session) {
            ([script], _) => json!(script),
            ([script, ..], _) if script.contains(' ') && !script.starts_with('/') => {
                anyhow::bail!(
                    "give the command as one string or as words, with sandgate's own options before it"
                )
            }
            (argv, None) => json!(argv),
            (argv, Some(_)) => json!(shlex::try_join(argv.iter().map(String::as_str))?),
        };
        let encoding = if self.gateway.json { "text" } else { "base64" };
        let body = json!({"command": command, "session": self.session, "timeout_s": self.timeout, "output_encoding": encoding});
        let request = self.gateway.request(Method::POST, &["sandboxes", &self.id, "exec"]);
        let result = self.gateway.call(request.json(&body)).await?;
        if self.gateway.json {
            table::write_out(format!("{result:#}\n"))?;
        } else {
            let stream =
                |name: &str| BASE64_STANDARD.decode(result[name].as_str().unwrap_or_default());
            table::write_out(stream("stdout")?)?;
            io::stderr().write_all(&stream("stderr")?)?;
            if let Some(ending @ ("timeout" | "out_of_memory")) = result["ended"].as_str() {
                eprintln!("sandgate: the command was ended by: {ending}");
            }
        }
        Ok(result["exit_code"].as_u64().map_or(124, |code| code as u8))
    }
}

impl Stop {
    pub(super) async fn run(self) -> Result<()> {
        let gateway = &self.gateway;
        let mut failures = Vec::new();
        let stopped: Value = if self.ids.is_empty() {
            let request = gateway.request(Method::DELETE, &["sandboxes"]).query(&self.selection);
            gateway.call(request).await?["sandboxes"].take()
        } else {
            let stops = self
                .ids
                .iter()
                .map(|id| gateway.call(gateway.request(Method::DELETE, &["sandboxes", id])));
            let outcomes = futures::future::join_all(stops).await.into_iter();
            outcomes
                .filter_map(|outcome| {
                    outcome.map_err(|error| failures.push(format!("{error:#}"))).ok()
                })
                .collect()
        };
        table::print(&stopped, &COLUMNS, gateway.json)?;
        anyhow::ensure!(failures.is_empty(), "{}", failures.join("; "));
        Ok(())
    }
}
