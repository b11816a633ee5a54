//! Time limits on queries. A connection whose server has gone silent never fails by itself.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::{Result, Store};

/// Longer than Postgres keeps the locks of a replica that died in a transaction.
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);
const REPORT_TIMEOUT: Duration = Duration::from_secs(300);
const PING_EVERY: Duration = Duration::from_secs(5);

pub(crate) trait QueryTimeout<T, E: From<sqlx::Error>>:
    Future<Output = std::result::Result<T, E>> + Sized
{
    /// Fails if the database has not answered within [`QUERY_TIMEOUT`].
    async fn with_timeout(self) -> std::result::Result<T, E> {
        timeout(QUERY_TIMEOUT, self).await.map_err(|late| sqlx::Error::Io(late.into()))?
    }
}

impl<T, E: From<sqlx::Error>, F: Future<Output = std::result::Result<T, E>>> QueryTimeout<T, E>
    for F
{
}

impl Store {
    /// Runs a slow query, such as a report, with a longer timeout. Fails early if the database
    /// stops answering pings.
    pub(crate) async fn run_slow_query<T>(
        &self,
        report: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let silence = async {
            loop {
                sleep(PING_EVERY).await;
                self.ping().await?;
            }
        };
        tokio::select! {
            finished = timeout(REPORT_TIMEOUT, report) => finished?,
            failed = silence => failed,
        }
    }
}
