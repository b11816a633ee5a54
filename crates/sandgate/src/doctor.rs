//! `sandgate doctor`: tries what `serve` needs, and says how to fix what fails.

use std::{process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use sandgate_control::{Command, ConfiguredBackend, Control, Origin, Program, StartRequest};
use sandgate_model::{Image, Tags};

use crate::config::{Access, Options};

#[derive(clap::Args)]
pub(crate) struct Doctor {
    /// Also run a command in a sandbox of this image on each backend, which costs money on a paid one
    #[arg(long)]
    image: Option<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(Default)]
struct Findings {
    failed: bool,
}

impl Findings {
    fn check<T>(
        &mut self,
        subject: &str,
        outcome: Result<T>,
        describe: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match &outcome {
            Ok(value) => println!("ok    {subject}: {}", describe(value)),
            Err(error) => println!("FAIL  {subject}: {error:#}"),
        }
        self.failed |= outcome.is_err();
        outcome.ok()
    }
}

impl Doctor {
    pub(crate) async fn run(self) -> ExitCode {
        let mut findings = Findings::default();
        self.examine(&mut findings).await;
        if findings.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }

    async fn examine(&self, findings: &mut Findings) -> Option<()> {
        let config =
            findings.check("configuration", self.options.read_config(), |_| "valid".into());
        let database = self.options.storage.open().await;
        let (store, _) = findings.check("database", database, |(_, name)| name.clone())?;

        let keys = store.keys().await.map_err(Into::into);
        let keys = findings.check("keys", keys, |keys| format!("{} stored", keys.len()))?;
        if store.deployment().await.is_ok_and(|deployment| deployment.is_copy()) {
            println!("warn  database: {}", crate::database::IS_A_COPY);
        }
        let config = config?;
        for name in config.keys.names().filter(|name| keys.iter().all(|key| key.name != **name)) {
            println!(
                "warn  configuration: no stored key is named `{name}`; check [keys.{name}] against `sandgate keys list`"
            );
        }
        for login in config.images.logins() {
            println!("ok    login: {}, for admins and the keys {:?}", login.id(), login.keys);
        }
        if let Some(storage) = config.storage.clone() {
            let subject = format!("storage {}", storage.host());
            let reached = sandgate_backends::check_storage(storage.into()).await;
            findings.check(&subject, reached.map_err(Into::into), |()| "reached".into());
        }

        // Set up each backend separately, so that one failure does not hide the results of the others.
        for (name, config) in config.split_by_backend() {
            let (subject, key) =
                (format!("backend {name}"), format!("{:032x}", rand::random::<u128>()));
            let access = Access { admin_key: Some(key.clone()), ..Access::default() };
            let reached = async {
                let control = config.control(&self.options.storage, store.clone(), access).await?;
                control.backends.named(&name)?.check().await?;
                Ok(control)
            };
            let Some(control) = findings
                .check(&subject, reached.await, |_| "reached, with the rights it needs".into())
            else {
                continue;
            };
            let backend = &control.backends.all()[0];
            for limitation in backend.limitations() {
                println!("warn  {subject}: {limitation}");
            }
            if let Some(image) =
                self.image.as_deref().or((backend.kind == "local").then_some("host"))
            {
                let trial = try_a_sandbox(&control, &key, backend, image).await;
                findings.check(&subject, trial, |()| format!("ran a command in `{image}`"));
            }
        }
        Some(())
    }
}

async fn try_a_sandbox(
    control: &Arc<Control>,
    key: &str,
    backend: &ConfiguredBackend,
    image: &str,
) -> Result<()> {
    control.jobs.start_renewing_leases();
    let caller = control.keys.authenticate([key])?;
    let request = StartRequest {
        origin: Origin::Image(Image { reference: image.into(), ..Image::default() }),
        backend: Some(backend.name.clone()),
        idle_timeout: Some(Duration::from_secs(60)),
        tags: Tags { experiment: Some("sandgate-doctor".into()), ..Tags::default() },
        ..StartRequest::default()
    };
    let id = control.starts.start(&caller, request).await?.id;
    let program = Program::Script("echo ok".into());
    let command = Command { timeout: Some(Duration::from_secs(30)), ..Command::new(program) };
    let outcome =
        async { control.sandboxes.handle(&caller, &id).await?.execute(command).await }.await;
    let stopped = control.stops.stop(&caller, &id).await;
    let outcome = outcome?;
    ensure!(
        outcome.stdout == "ok\n",
        "`echo ok` failed: {}",
        String::from_utf8_lossy(&outcome.stderr)
    );
    stopped.map(drop).context("its sandbox could not be stopped")
}
