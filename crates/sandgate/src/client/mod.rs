//! The commands that call a running gateway's `/v1`.

mod budgets;
pub(crate) mod build;
pub(crate) mod images;
mod reports;
mod sandboxes;
pub(crate) mod table;

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use reqwest::{Client, Method, RequestBuilder, Response};
use sandgate_model::HttpUrl;
use serde::Serialize;
use serde_json::Value;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Start a sandbox and print its id
    Start(sandboxes::Start),
    /// List sandboxes
    Ls(sandboxes::Ls),
    /// Run a command in a sandbox, and exit as it did: with 124 after a timeout, or 125 if it could not be run
    Exec(sandboxes::Exec),
    /// Stop sandboxes
    Stop(sandboxes::Stop),
    /// Report what sandboxes cost
    Cost(reports::Report),
    /// Report how long calls took
    Latency(reports::Report),
    /// List, set or delete budgets
    Budgets(budgets::Budgets),
}

impl Command {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Exec(exec) => return Ok(exec.run().await),
            Self::Start(start) => start.run().await?,
            Self::Ls(ls) => ls.run().await?,
            Self::Stop(stop) => stop.run().await?,
            Self::Cost(report) => report.cost().await?,
            Self::Latency(report) => report.latency().await?,
            Self::Budgets(budgets) => budgets.run().await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Gateway")]
pub(crate) struct Gateway {
    /// Where the gateway is
    #[arg(
        long = "url",
        env = "SANDGATE_URL",
        value_name = "URL",
        default_value = "http://127.0.0.1:8080"
    )]
    #[arg(value_parser = Endpoint::at, global = true, hide_env_values = true)]
    at: Endpoint,
    /// Your key, if the gateway needs one
    #[arg(
        long,
        env = "SANDGATE_API_KEY",
        value_name = "KEY",
        global = true,
        hide_env_values = true
    )]
    api_key: Option<String>,
    /// Print JSON instead of a table
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(Clone)]
struct Endpoint {
    url: HttpUrl,
    http: Client,
}

impl Endpoint {
    fn at(text: &str) -> Result<Self> {
        let url: HttpUrl = text.parse()?;
        let mut http = Client::builder();
        if url.scheme() == "http" {
            // Skip loading root certificates. A slim image has none, and loading them takes longer
            // than a command.
            http = http.tls_certs_only([]);
        }
        if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            // Bypass `HTTP_PROXY`, which would see the key and could not reach this machine's loopback.
            http = http.no_proxy();
        }
        Ok(Self { url, http: http.build().map_err(|cause| anyhow!("{:#}", anyhow!(cause)))? })
    }
}

impl Gateway {
    /// `path` follows `/v1`. Each segment is escaped.
    pub(crate) fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let url = self.at.url.join(["v1"].iter().chain(path).copied());
        let key = self.api_key.as_deref().map(str::trim);
        key.into_iter().fold(self.at.http.request(method, url), RequestBuilder::bearer_auth)
    }

    /// Sends the request. An error status becomes an error with the gateway's message.
    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let address = self.at.url.origin().ascii_serialization();
        let silent = || {
            format!(
                "no answer from {address}; is `sandgate serve` running there? --url names another"
            )
        };
        let response =
            request.send().await.map_err(reqwest::Error::without_url).with_context(silent)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let problem: Value = response.json().await.unwrap_or_default();
        Err(match problem["detail"].as_str() {
            _ if status == 401 && self.api_key.is_none() => {
                anyhow!("this gateway needs a key: set SANDGATE_API_KEY")
            }
            Some(detail) => anyhow!("{detail}"),
            None => anyhow!("{address} answered {status}"),
        })
    }

    /// Lists the matching sandboxes, fetching every page.
    pub(crate) async fn sandboxes(&self, filter: &impl Serialize) -> Result<Vec<Value>> {
        let (mut sandboxes, mut cursor) = (Vec::new(), None::<String>);
        loop {
            let paging = [("limit", Some("1000")), ("cursor", cursor.as_deref())];
            let request = self.request(Method::GET, &["sandboxes"]).query(filter).query(&paging);
            let mut page = self.call(request).await?;
            sandboxes.append(page["sandboxes"].as_array_mut().context("that is no sandgate")?);
            cursor = page["next_cursor"].as_str().map(String::from);
            if cursor.is_none() {
                return Ok(sandboxes);
            }
        }
    }

    /// Sends the request and parses the JSON reply. An empty reply is null.
    pub(crate) async fn call(&self, request: RequestBuilder) -> Result<Value> {
        let body = self.send(request).await?.bytes().await?;
        if body.is_empty() {
            Ok(Value::Null)
        } else {
            serde_json::from_slice(&body).context("that is no sandgate")
        }
    }
}
