//! `sandgate bench`: times a running gateway's backends, as its callers see them.

mod probe;
mod report;
mod trials;

use std::{pin::pin, process::ExitCode, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ValueEnum, value_parser};
use reqwest::Method;
use serde_json::Value;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use self::{probe::Probe, report::Report, trials::Trial};
use crate::client::Gateway;

const CHECK_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Bench {
    /// An OCI image with `sh`, `head` and `yes`, or `host` on the local backend
    image: String,
    /// The backends to compare [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    backend: Vec<String>,
    /// The trials to run [default: all]
    #[arg(long, value_name = "TRIAL,...", value_delimiter = ',')]
    only: Vec<Trial>,
    /// Of each quick call. Slow ones get a twentieth of that
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..=1_000_000))]
    samples: u32,
    /// In the burst and in the rollout
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=1000))]
    sandboxes: u32,
    /// For each sandbox of the rollout
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=1_000_000))]
    steps: u32,
    /// Of each sandbox
    #[arg(long)]
    cpus: Option<f64>,
    /// Such as 512M or 8G
    #[arg(long)]
    memory: Option<String>,
    /// Stop once the run has cost this much
    #[arg(long, default_value_t = 1.0, value_name = "USD", value_parser = dollars)]
    max_usd: f64,
    #[command(flatten)]
    gateway: Gateway,
    /// The experiment tag on every sandbox that this run starts.
    #[arg(skip = format!("bench-{:08x}", rand::random::<u32>()))]
    experiment: String,
    /// Once this is cancelled, no new sample begins.
    #[arg(skip)]
    halt: CancellationToken,
}

fn dollars(text: &str) -> Result<f64> {
    let amount = text.trim_start_matches('$').parse().ok().filter(|amount| *amount > 0.0);
    amount.context("expected an amount above 0, such as 0.50")
}

impl Bench {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let backends = self.backends().await?;
        let mut signals = Signals::listen()?;
        let mut report = Report::default();
        let left_over = || {
            let experiment = &self.experiment;
            format!("sandboxes may be left: run `sandgate stop --experiment {experiment}`")
        };
        let cut_short = {
            let mut work = pin!(self.measure(&backends, &mut report));
            let cause = tokio::select! {
                () = &mut work => None,
                Err(cause) = self.watch_spending() => Some(cause),
                () = signals.next() => Some(anyhow!("it was interrupted")),
            };
            if cause.is_some() {
                // Wait for the calls in flight, because a dropped call could still create a sandbox
                // or a snapshot.
                self.halt.cancel();
                eprintln!("cleaning up");
                tokio::select! {
                    () = work => {}
                    Err(error) = self.keep_stopping() => return Err(error.context(left_over())),
                    () = signals.next() => return Err(anyhow!(left_over())),
                }
            }
            cause
        };
        self.stop_all().await.with_context(left_over)?;
        report.print(&self.experiment, &self.started().await?, self.gateway.json)?;
        match cut_short {
            Some(cause) => Err(cause.context("the run is not complete")),
            None if report.has_failures() => Ok(ExitCode::FAILURE),
            None => Ok(ExitCode::SUCCESS),
        }
    }

    async fn backends(&self) -> Result<Vec<Value>> {
        let mut listed =
            self.gateway.call(self.gateway.request(Method::GET, &["backends"])).await?;
        let mut backends: Vec<Value> = serde_json::from_value(listed["backends"].take())?;
        let names = Vec::from_iter(backends.iter().filter_map(|backend| backend["name"].as_str()));
        for wanted in &self.backend {
            let all = names.join(", ");
            ensure!(names.contains(&&**wanted), "there is no backend `{wanted}`, only: {all}");
        }
        backends.retain(|backend| {
            self.backend.is_empty() || self.backend.iter().any(|name| backend["name"] == *name)
        });
        Ok(backends)
    }

    /// Backends take turns at each trial, so that a run which is cut short still compares them.
    async fn measure(&self, backends: &[Value], report: &mut Report) {
        let trials = if self.only.is_empty() { Trial::value_variants() } else { &self.only };
        for (index, trial) in trials.iter().enumerate() {
            for backend in backends {
                let name = backend["name"].as_str().unwrap_or_default();
                if !trial.is_offered_by(backend) {
                    report.skip(*trial, name);
                    continue;
                }
                eprintln!("[{}/{}] {trial} on {name}", index + 1, trials.len());
                let probe = Probe::new(self, name);
                let outcome = trial.run(&probe).await.and(self.stop_all().await);
                report.add(name, probe.into_samples());
                if self.halt.is_cancelled() {
                    return;
                }
                if let Err(error) = outcome {
                    report.fail(*trial, name, &error);
                }
            }
        }
    }

    /// Fails once the run has cost `--max-usd`. This polls because only an admin key can set a budget.
    async fn watch_spending(&self) -> Result<()> {
        loop {
            sleep(CHECK_EVERY).await;
            let spent = report::cost(&self.started().await?);
            ensure!(spent < self.max_usd, "it has spent ${spent:.6}, which reaches --max-usd");
        }
    }

    /// Stops the run's sandboxes repeatedly, so that the calls in flight end soon.
    async fn keep_stopping(&self) -> Result<()> {
        loop {
            self.stop_all().await?;
            sleep(CHECK_EVERY).await;
        }
    }

    async fn stop_all(&self) -> Result<()> {
        let request = self.gateway.request(Method::DELETE, &["sandboxes"]);
        self.gateway.call(request.query(&[("experiment", &self.experiment)])).await.map(drop)
    }

    async fn started(&self) -> Result<Vec<Value>> {
        self.gateway.sandboxes(&[("experiment", &self.experiment)]).await
    }
}

struct Signals([Signal; 3]);

impl Signals {
    fn listen() -> Result<Self> {
        let [interrupt, terminate, hangup] =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
        Ok(Self([interrupt?, terminate?, hangup?]))
    }

    async fn next(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
