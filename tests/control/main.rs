//! `control` in this process, on SQLite and a scripted backend, so that a race takes milliseconds.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod parts;
mod races;
mod scripted;

use std::{ops::Deref, sync::Arc, time::Duration};

use sandgate_control::{Caller, ConfiguredBackend, Control, Origin, Setup, StartRequest};
use sandgate_model::{Image, Price, Sandbox, SandboxId};
use sandgate_store::Store;
use scripted::Scripted;
use sqlx::{AnyConnection, Connection};
use tempfile::TempDir;

struct Database {
    url: String,
    _folder: TempDir,
}

/// A gateway without HTTP. Its background jobs run only after `jobs.start()`.
#[derive(Clone)]
struct Replica {
    control: Arc<Control>,
    admin: Caller,
}

impl Database {
    fn new() -> Self {
        // In memory where possible, since SQLite flushes each commit.
        let folder = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        Self { url: sandgate_store::sqlite_url(&folder.path().join("db")), _folder: folder }
    }

    async fn replica(&self, backend: &Scripted) -> Replica {
        self.replica_with(&[backend], None).await
    }

    /// Each replica has a node of its own.
    async fn replica_with(&self, backends: &[&Scripted], cap: Option<u32>) -> Replica {
        let configure = |(index, backend): (usize, &&Scripted)| {
            let (name, driver) = (format!("backend{index}"), Box::new(Scripted::clone(backend)));
            let mut configured = ConfiguredBackend::new(name, "scripted", Price::E2B, &(), driver);
            configured.max_sandboxes = cap;
            configured
        };
        let store = Store::open(&self.url).await.unwrap();
        let setup = Setup {
            deployment: store.deployment().await.unwrap(),
            store,
            backends: backends.iter().enumerate().map(configure).collect(),
            routing: Default::default(),
            key_limits: Default::default(),
            pools: Vec::new(),
            sdk_default_sizes: Vec::new(),
            settings: Default::default(),
            builds: Default::default(),
            images: Default::default(),
            storage: None,
            node: Some(SandboxId::random().to_string()),
            admin_key: None,
            always_need_key: false,
            token_secret: String::new(),
        };
        let control = Arc::new(Control::new(setup).await.unwrap());
        Replica { admin: control.keys.authenticate([""]).unwrap(), control }
    }

    async fn query(&self, sql: &'static str) -> Option<i64> {
        let mut connection = AnyConnection::connect(&self.url).await.unwrap();
        sqlx::query_scalar(sql).fetch_optional(&mut connection).await.unwrap()
    }

    async fn open_intervals(&self) -> i64 {
        self.query("SELECT COUNT(*) FROM cost_intervals WHERE ended_at IS NULL").await.unwrap()
    }

    async fn places_held(&self) -> i64 {
        self.query("SELECT COUNT(*) FROM sandboxes WHERE active = 1").await.unwrap()
    }

    /// As if the replicas that hold leases had been silent for long.
    async fn let_leases_lapse(&self) {
        self.query("UPDATE sandboxes SET lease_until = 0, check_at = 0 WHERE lease_until > 0")
            .await;
    }
}

impl Deref for Replica {
    type Target = Control;

    fn deref(&self) -> &Control {
        &self.control
    }
}

impl Replica {
    /// Returns as soon as the start is on record.
    async fn begin(&self, request: StartRequest) -> SandboxId {
        self.starts.start(&self.admin, request).await.unwrap().id
    }

    async fn run(&self, request: StartRequest) -> SandboxId {
        self.records.running(&self.admin, &self.begin(request).await).await.unwrap().id
    }

    async fn settled(&self, id: &SandboxId) -> Sandbox {
        self.records.settled(&self.admin, id, None).await.unwrap()
    }

    async fn stop(&self, id: &SandboxId) -> Sandbox {
        self.stops.stop(&self.admin, id).await.unwrap()
    }
}

fn image() -> Image {
    Image { reference: "host".into(), ..Image::default() }
}

fn request() -> StartRequest {
    StartRequest { origin: Origin::Image(image()), ..StartRequest::default() }
}

fn restartable() -> StartRequest {
    StartRequest { keep_stopped_for: Some(Duration::from_secs(600)), ..request() }
}

#[tokio::test]
async fn a_start_has_the_id_and_digest_that_the_released_version_gave_it() {
    let database = Database::new();
    let replica = database.replica(&Scripted::default()).await;
    let mut request =
        StartRequest { idempotency_key: Some("k".into()), cpus: Some(2.0), ..request() };
    request.env.insert("A".into(), "b".into());
    request.tags.labels.insert("x".into(), "y".into());

    let sandbox = replica.settled(&replica.begin(request).await).await;
    assert_eq!(sandbox.id.as_str(), "0957ca85469a9ba23253074aa307c18a");
    assert_eq!(sandbox.request_digest.unwrap(), "667f5f0c4fcd7bf916b15d433569c0e6");
}
