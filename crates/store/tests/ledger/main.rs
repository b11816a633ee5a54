//! The store against a real database: SQLite, or the Postgres server in `SANDGATE_TEST_POSTGRES`.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod budgets;
mod cost;
mod operations;
mod upgrades;

use std::{env, time::Duration};

use jiff::Timestamp;
use sandgate_model::{
    ByteSize, Placement, Price, Resources, Sandbox, SandboxId, Spec, Start,
    lifecycle::{self, Event, Limits},
};
use sandgate_store::{Dimension, Report, Store};
use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use tempfile::TempDir;

const HOUR: Duration = Duration::from_secs(3600);

struct Database {
    store: Store,
    url: String,
    _folder: TempDir,
}

async fn database() -> Database {
    let (url, folder) = empty_database().await;
    Database { store: Store::open(&url).await.unwrap(), url, _folder: folder }
}

async fn empty_database() -> (String, TempDir) {
    sqlx::any::install_default_drivers();
    // A name that a URL would misread.
    let folder = TempDir::with_prefix("a b%41?#").unwrap();
    let url = match env::var("SANDGATE_TEST_POSTGRES") {
        Err(_) => sandgate_store::sqlite_url(&folder.path().join("ledger.db")),
        Ok(server) => {
            let name = format!("ledger_{}", SandboxId::random());
            run(&server, &format!("CREATE DATABASE {name}")).await;
            format!("{}/{name}", server.rsplit_once('/').unwrap().0)
        }
    };
    (url, folder)
}

async fn run(url: &str, statement: &str) {
    let mut connection = AnyConnection::connect(url).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(statement)).execute(&mut connection).await.unwrap();
}

async fn insert(store: &Store, sandbox: &Sandbox) {
    let mut transaction = store.begin().await.unwrap();
    assert!(transaction.insert(sandbox).await.unwrap());
    transaction.commit().await.unwrap();
}

fn midnight() -> Timestamp {
    "2027-01-01T00:00Z".parse().unwrap()
}

fn apply(sandbox: &mut Sandbox, event: Event, at: Timestamp) {
    let limits = Limits { max_idle_timeout: HOUR, retention: HOUR };
    *sandbox = lifecycle::apply(sandbox, event, at, limits).unwrap().0;
}

/// A sandbox that is starting, with 2 vCPUs and 4 GiB at E2B's prices.
fn sandbox(at: Timestamp) -> Sandbox {
    let resources = Resources { millicpus: 2000, memory: ByteSize::gib(4), ..Resources::default() };
    let rate = Price::E2B.rate(&resources);
    let spec = Spec {
        resources,
        network: true,
        own_kernel: false,
        idle_timeout: HOUR,
        max_lifetime: HOUR,
    };
    let placement = Placement { backend: "a".into(), ..Placement::default() };
    let mut sandbox = Sandbox::new(SandboxId::random(), spec, placement, at);
    apply(&mut sandbox, Event::Admit { start: Start::Create, rate }, at);
    sandbox
}

fn report(group_by: &str) -> Report {
    let group_by =
        group_by.split_terminator(',').map(|name| name.parse::<Dimension>().unwrap()).collect();
    Report { owner: None, group_by, from: Timestamp::UNIX_EPOCH, to: Timestamp::MAX }
}
