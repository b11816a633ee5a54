//! Opening and migrating the database.

use std::{path::Path, time::Duration};

use sqlx::{
    AnyConnection, ConnectOptions, Connection,
    any::{AnyConnectOptions, AnyPoolOptions},
    migrate::MigrateError,
    sqlite::SqliteConnectOptions,
};

use crate::{
    Engine, QueryTimeout, Result, Store, StoreError, transaction_limiter::TransactionLimiter,
};

const CONNECTIONS: u32 = 16;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that was used this recently is not pinged before its next use.
const SKIP_PING_WITHIN: Duration = Duration::from_millis(100);

/// The URL of an SQLite file, given its absolute path.
pub fn sqlite_url(file: &Path) -> String {
    // sqlx escapes every special character except `%`.
    let file = file.to_string_lossy().replace('%', "%25");
    SqliteConnectOptions::new().filename(file).create_if_missing(true).to_url_lossy().into()
}

impl Store {
    /// Connects, and brings the schema up to date. A newer schema is refused untouched.
    pub async fn open(url: &str) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let engine = match url.split(':').next() {
            Some("postgres" | "postgresql") => Engine::Postgres,
            Some("sqlite") => Engine::Sqlite,
            _ => return Err(StoreError::UnknownEngine),
        };
        let options = url.parse::<AnyConnectOptions>()?.disable_statement_logging();

        // Connect without a pool, which would retry and then report a timeout instead of the real error.
        let mut connection = tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await??;
        prepare(engine, &mut connection).await?;
        sqlx::migrate!("../../migrations").run(&mut connection).await.map_err(
            |error| match error {
                MigrateError::VersionMissing(version) => StoreError::Newer(version),
                other => StoreError::Migration(other),
            },
        )?;
        connection.close().await?;

        let pool = |size| {
            AnyPoolOptions::new()
                .max_connections(size)
                .acquire_timeout(CONNECT_TIMEOUT)
                .after_connect(move |connection, _| Box::pin(prepare(engine, connection)))
                .test_before_acquire(false)
                .before_acquire(move |connection, state| match state.idle_for < SKIP_PING_WITHIN {
                    true => Box::pin(async { Ok(true) }),
                    false => Box::pin(ping_connection(engine, connection)),
                })
                .after_release(move |connection, _| Box::pin(ping_connection(engine, connection)))
                .connect_lazy_with(options.clone())
        };
        let (reads, writes) = match engine {
            Engine::Postgres => {
                let shared = pool(CONNECTIONS);
                (shared.clone(), shared)
            }
            Engine::Sqlite => (pool(4), pool(1)),
        };
        // Some connections stay free for reads and leases.
        let max_concurrent = (writes.options().get_max_connections() * 3).div_ceil(4);
        let limiter = TransactionLimiter::new(max_concurrent, CONNECT_TIMEOUT).into();
        Ok(Self { reads, writes, limiter, engine })
    }
}

async fn prepare(engine: Engine, connection: &mut AnyConnection) -> sqlx::Result<()> {
    let setting = match engine {
        Engine::Sqlite => "PRAGMA journal_mode = WAL",
        // A replica that vanishes in a transaction would otherwise keep its locks from the others for hours.
        Engine::Postgres => "SET idle_in_transaction_session_timeout = '15s'",
    };
    sqlx::query(setting).execute(connection).await?;
    Ok(())
}

/// Pings with a time limit. The pool's own ping has none, so an unresponsive connection would
/// occupy its slot for ever.
async fn ping_connection(engine: Engine, connection: &mut AnyConnection) -> sqlx::Result<bool> {
    if engine == Engine::Postgres {
        connection.ping().with_timeout().await?;
    }
    Ok(true)
}
