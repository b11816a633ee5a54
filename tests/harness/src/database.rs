//! Makes and copies the databases that test gateways use.

use std::{env, fs, path::Path};

use reqwest::Url;
use sqlx::{AnyConnection, AssertSqlSafe, Connection};

/// The URL of the server that the environment names, if any.
pub(crate) fn postgres_server() -> Option<String> {
    env::var("SANDGATE_TEST_POSTGRES").ok()
}

pub(crate) fn sqlite_url(file: &Path) -> String {
    format!("sqlite://{}?mode=rwc", file.display())
}

/// Makes a database on `server` from the database `template`, and returns its URL.
pub(crate) async fn create_on_postgres(server: &str, template: &str) -> String {
    let name = format!("sandgate_{:016x}", rand::random::<u64>());
    let mut connection = AnyConnection::connect(server).await.unwrap();
    let create = AssertSqlSafe(format!("CREATE DATABASE {name} TEMPLATE {template}"));
    sqlx::raw_sql(create).execute(&mut connection).await.unwrap();
    let mut url = Url::parse(server).unwrap();
    url.set_path(&name);
    url.into()
}

/// Copies a database that has no connections, and returns the copy's URL.
pub(crate) async fn copy(url: &str) -> String {
    let url = Url::parse(url).unwrap();
    if url.scheme() != "sqlite" {
        return create_on_postgres(&postgres_server().unwrap(), &url.path()[1..]).await;
    }
    let original = Path::new(url.path());
    let copy = original.with_file_name(format!("{:08x}.db", rand::random::<u32>()));
    fs::copy(original, &copy).unwrap();
    let log = original.with_extension("db-wal");
    if log.exists() {
        fs::copy(log, copy.with_extension("db-wal")).unwrap();
    }
    sqlite_url(&copy)
}
