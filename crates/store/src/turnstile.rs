//! Lets transactions wait their turn in memory.
//!
//! A burst of starts would otherwise take every connection, and its tail would time out as if the
//! database were away. Here a wait lasts as long as those ahead are getting through.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout},
};

pub(crate) struct Turnstile {
    turns: Semaphore,
    patience: Duration,
    last_passed: Mutex<Instant>,
}

impl Turnstile {
    pub(crate) fn new(at_once: u32, patience: Duration) -> Self {
        Self {
            turns: Semaphore::new(at_once as usize),
            patience,
            last_passed: Instant::now().into(),
        }
    }

    /// Runs `connect` when its turn has come. The turn lasts until the permit is dropped.
    pub(crate) async fn pass<T>(
        &self,
        connect: impl Future<Output = sqlx::Result<T>>,
    ) -> sqlx::Result<(T, SemaphorePermit<'_>)> {
        let mut turn = std::pin::pin!(self.turns.acquire());
        let turn = loop {
            match timeout(self.patience, &mut turn).await {
                Ok(turn) => break turn.map_err(|_| sqlx::Error::PoolClosed)?,
                Err(_) if self.last_passed.lock().elapsed() < self.patience => {}
                Err(_) => return Err(sqlx::Error::PoolTimedOut),
            }
        };
        let connected = connect.await?;
        *self.last_passed.lock() = Instant::now();
        Ok((connected, turn))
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
        let turnstile = Turnstile::new(1, 10 * SECOND);
        let connect = async |outcome: fn() -> sqlx::Result<()>, takes| {
            let connecting = async {
                sleep(takes).await;
                outcome()
            };
            turnstile.pass(connecting).await.is_ok()
        };
        assert!(!join_all((0..100).map(|_| connect(|| Ok(()), SECOND))).await.contains(&false));

        let began = Instant::now();
        let away = || connect(|| Err(sqlx::Error::PoolTimedOut), 10 * SECOND);
        assert!(!join_all((0..100).map(|_| away())).await.contains(&true));
        assert!(began.elapsed() <= 20 * SECOND);
    }
}
