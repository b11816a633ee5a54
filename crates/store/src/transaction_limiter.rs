//! Limits how many transactions run at once, and queues the others in memory.
//!
//! A burst of starts would otherwise take every connection, and the last starts would time out as
//! if the database were down. Here a transaction keeps waiting as long as those ahead of it are
//! getting connections.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout},
};

pub(crate) struct TransactionLimiter {
    permits: Semaphore,
    stall_timeout: Duration,
    last_connected: Mutex<Instant>,
}

impl TransactionLimiter {
    pub(crate) fn new(max_concurrent: u32, stall_timeout: Duration) -> Self {
        Self {
            permits: Semaphore::new(max_concurrent as usize),
            stall_timeout,
            last_connected: Instant::now().into(),
        }
    }

    /// Runs `connect` once there is a permit. Keep the permit until the transaction has ended.
    pub(crate) async fn acquire<T>(
        &self,
        connect: impl Future<Output = sqlx::Result<T>>,
    ) -> sqlx::Result<(T, SemaphorePermit<'_>)> {
        let mut permit = std::pin::pin!(self.permits.acquire());
        let permit = loop {
            match timeout(self.stall_timeout, &mut permit).await {
                Ok(permit) => break permit.map_err(|_| sqlx::Error::PoolClosed)?,
                Err(_) if self.last_connected.lock().elapsed() < self.stall_timeout => {}
                Err(_) => return Err(sqlx::Error::PoolTimedOut),
            }
        };
        let connected = connect.await?;
        *self.last_connected.lock() = Instant::now();
        Ok((connected, permit))
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::sleep;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn a_long_line_gets_through_but_does_not_wait_long_for_a_database_that_is_away() {
        let limiter = TransactionLimiter::new(1, 10 * SECOND);
        let connect = async |outcome: fn() -> sqlx::Result<()>, takes| {
            let connecting = async {
                sleep(takes).await;
                outcome()
            };
            limiter.acquire(connecting).await.is_ok()
        };
        assert!(!join_all((0..100).map(|_| connect(|| Ok(()), SECOND))).await.contains(&false));

        let began = Instant::now();
        let away = || connect(|| Err(sqlx::Error::PoolTimedOut), 10 * SECOND);
        assert!(!join_all((0..100).map(|_| away())).await.contains(&true));
        assert!(began.elapsed() <= 20 * SECOND);
    }
}
