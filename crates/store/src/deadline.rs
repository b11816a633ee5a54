//! Time limits on queries. A connection whose server has gone silent never fails by itself.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::{Result, Store};

/// It outlasts the locks of a replica that vanished in a transaction.
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);
const REPORT_TIMEOUT: Duration = Duration::from_secs(300);
const PING_EVERY: Duration = Duration::from_secs(5);

pub(crate) trait InTime<T, E: From<sqlx::Error>>:
    Future<Output = std::result::Result<T, E>> + Sized
{
    /// Fails if the database has not answered within [`QUERY_TIMEOUT`].
    async fn in_time(self) -> std::result::Result<T, E> {
        timeout(QUERY_TIMEOUT, self).await.map_err(|late| sqlx::Error::Io(late.into()))?
    }
}

impl<T, E: From<sqlx::Error>, F: Future<Output = std::result::Result<T, E>>> InTime<T, E> for F {}

impl Store {
    /// For a report, which may take long on a large ledger. It fails once the database stops answering pings.
    pub(crate) async fn while_answering<T>(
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
