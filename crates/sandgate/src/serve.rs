//! `sandgate serve`.

use std::{num::NonZeroU32, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandgate_api::Tls;
use sandgate_control::Control;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use crate::{
    config::{Access, Options},
    logging::Logging,
};

const MIN_SECRET_LENGTH: usize = 16;

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// On any address but loopback, every call needs a key
    #[arg(long, env = "SANDGATE_LISTEN", default_value = "127.0.0.1:8080", value_name = "ADDR")]
    listen: String,
    /// Serve HTTPS with this PEM certificate chain, which is read again when it changes
    #[arg(long, env = "SANDGATE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, env = "SANDGATE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// An admin key that is not stored, for where nobody can run `keys create`
    #[arg(long, env = "SANDGATE_ADMIN_KEY", value_name = "KEY", hide_env_values = true)]
    admin_key: Option<String>,
    /// Makes sandboxes' own tokens; replicas must share it [default: the admin key, or else a file in the data folder]
    #[arg(long, env = "SANDGATE_TOKEN_SECRET", value_name = "TEXT", hide_env_values = true)]
    token_secret: Option<String>,
    /// How long calls in flight get to finish after SIGTERM or Ctrl-C
    #[arg(long, env = "SANDGATE_DRAIN_TIMEOUT", default_value_t = 30, value_name = "SECONDS")]
    drain_timeout: u32,
    #[command(flatten)]
    logging: Logging,
}

impl Serve {
    pub(crate) async fn run(self) -> Result<()> {
        let _traces = self.logging.start()?;
        // Each sandbox and each client takes a descriptor, and the usual soft limit is 1,024.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        for (name, secret) in [("admin key", &self.admin_key), ("token secret", &self.token_secret)]
        {
            ensure!(
                secret.as_ref().is_none_or(|secret| secret.trim().len() >= MIN_SECRET_LENGTH),
                "the {name} must have at least {MIN_SECRET_LENGTH} characters"
            );
        }

        let config = self.options.read_config()?;
        // The defaults would change with the admin key, or differ between replicas.
        ensure!(
            config.storage.is_none() || self.token_secret.is_some(),
            "[storage] needs --token-secret (SANDGATE_TOKEN_SECRET), which encrypts snapshots' variables: \
             give every replica the same one, and keep it"
        );
        let (scheme, tls) = match self.tls_cert.zip(self.tls_key) {
            Some((certificate, key)) => ("https", Some(Tls::load(certificate, key).await?)),
            None => ("http", None),
        };
        let listener = TcpListener::bind(self.listen.trim()).await;
        let listener = listener.with_context(|| format!("cannot listen on {}", self.listen))?;
        let address = listener.local_addr()?;
        let (store, database) = self.options.storage.open().await?;
        let token_secret = match self.token_secret.as_ref().or(self.admin_key.as_ref()) {
            Some(given) => given.trim().to_owned(),
            None => self.options.storage.token_secret()?,
        };
        let access = Access {
            admin_key: self.admin_key,
            always_need_key: !address.ip().is_loopback(),
            token_secret,
        };
        let control = config.control(&self.options.storage, store.clone(), access).await?;
        control.jobs.start();
        control.backends.all().iter().for_each(|backend| backend.start_monitoring());

        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut signalled =
            async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        let draining = CancellationToken::new();
        let router = sandgate_api::router(sandgate_api::App {
            control: control.clone(),
            store,
            rock: config.rock.clone(),
            e2b: config.e2b,
            signers: Default::default(),
        });
        let mut limits = config.limits;
        // Keep half of the file descriptors for links and the database.
        if let Some(half) = maximum.and_then(|all| NonZeroU32::new((all / 2).try_into().ok()?)) {
            limits.max_connections = limits.max_connections.min(half);
        }
        let server = sandgate_api::Server::new(listener, tls, router, limits)?;
        let server = tokio::spawn(server.run(draining.clone()));
        announce(&format!("{scheme}://{address}"), &database, &control);

        signalled().await;
        tracing::info!("finishing the calls in flight; sandboxes keep running");
        draining.cancel();
        let mut deadline = Instant::now() + Duration::from_secs(self.drain_timeout.into());
        tokio::select! {
            _ = timeout_at(deadline, server) => {}
            () = signalled() => deadline = Instant::now(),
        }
        let time_left = deadline.saturating_duration_since(Instant::now());
        control.jobs.shut_down(time_left).await.context("the last operations were not recorded")
    }
}

fn announce(url: &str, database: &str, control: &Control) {
    let keys =
        if control.keys.are_needed() { "needed (sandgate keys create NAME)" } else { "not needed" };
    let mut lines = format!(
        "sandgate listens on {url}\n  dashboard {url}/\n  API docs  {url}/docs\n  database  {database}\n  keys      {keys}"
    );
    for backend in control.backends.all() {
        lines += &format!("\n  backend   {} ({})", backend.name, backend.kind);
    }
    println!("{lines}");
    if control.backends.deployment.is_copy() {
        tracing::warn!("{}", crate::database::IS_A_COPY);
    }
    for backend in control.backends.all() {
        for limitation in backend.limitations() {
            tracing::warn!(backend = backend.name, "{limitation}");
        }
    }
}
