//! Decides whether a failed read from a registry is repeated, and after how long.

use std::{collections::BTreeMap, time::Duration};

use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use parking_lot::Mutex;
use reqwest::{
    Response,
    header::{self, HeaderMap},
};
use tokio::time::{Instant, sleep};

use super::error::{RegistryError, Result};

const MAX_RETRIES: u32 = 5;
const FIRST_DELAY: Duration = Duration::from_millis(250);
/// No retry begins later than this after the first of a series of failures.
const RETRY_WINDOW: Duration = Duration::from_secs(90);

/// The clients that a registry has told to wait for longer than [`RETRY_WINDOW`], with the status of
/// that answer. A start that tries again opens a new client, which must not ask before the time.
static LONG_WAITS: Mutex<BTreeMap<String, (Instant, u16)>> = Mutex::new(BTreeMap::new());
const LONGEST_WAIT: Duration = Duration::from_secs(6 * 3600);

/// `client` identifies a repository and a login.
pub(super) fn note_long_wait(client: &str, response: &Response) {
    let asked =
        retry_after(response.headers()).filter(|_| matches!(response.status().as_u16(), 429 | 503));
    if let Some(wait) = asked.filter(|wait| *wait > RETRY_WINDOW) {
        let (mut waits, now) = (LONG_WAITS.lock(), Instant::now());
        waits.retain(|_, (until, _)| *until > now);
        waits.insert(client.into(), (now + wait.min(LONGEST_WAIT), response.status().as_u16()));
    }
}

pub(super) fn check_long_wait(client: &str) -> Result<()> {
    let Some(&(until, status)) = LONG_WAITS.lock().get(client) else { return Ok(()) };
    match until.checked_duration_since(Instant::now()) {
        None => Ok(()),
        retry_after => Err(RegistryError::Busy { status, retry_after }),
    }
}

/// Counts consecutive failures.
#[derive(Default)]
pub(super) struct Backoff {
    retries: u32,
    first_failure: Option<Instant>,
}

impl Backoff {
    /// Sleeps until the next attempt is due. Returns `error` if there is to be no further attempt.
    pub(super) async fn wait(&mut self, error: RegistryError) -> Result<()> {
        let Some(delay) = self.next_delay(&error) else { return Err(error) };
        tracing::debug!(%error, ?delay, "repeating a request to a registry");
        sleep(delay).await;
        Ok(())
    }

    fn next_delay(&mut self, error: &RegistryError) -> Option<Duration> {
        if !error.is_transient() || self.retries == MAX_RETRIES {
            return None;
        }
        let mut delay = (FIRST_DELAY * (1 << self.retries)).mul_f64(rand::random_range(0.5..1.0));
        if let RegistryError::Busy { retry_after: Some(asked), .. } = error {
            delay = delay.saturating_add(*asked);
        }
        self.retries += 1;
        let spent = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        (spent.saturating_add(delay) <= RETRY_WINDOW).then_some(delay)
    }
}

/// Repeats `attempt` while it fails with a transient error, within the limits of [`Backoff`].
pub(crate) async fn with_retries<T, F: Future<Output = Result<T>>>(
    attempt: impl Fn() -> F,
) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) => backoff.wait(error).await?,
        }
    }
}

/// Reads `Retry-After`, which is a number of seconds or a date.
pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = DateTimeParser::new().parse_timestamp(text).ok()?;
        date.duration_since(Timestamp::now()).try_into().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(retry_after_header: &str) -> RegistryError {
        let headers = [(header::RETRY_AFTER, retry_after_header.parse().unwrap())];
        RegistryError::Busy {
            status: 429,
            retry_after: retry_after(&HeaderMap::from_iter(headers)),
        }
    }

    #[test]
    fn retries_are_bounded_and_follow_retry_after() {
        let first_delay = |error| Backoff::default().next_delay(&error).map(|it| it.as_secs());
        assert_eq!(first_delay(busy("7")), Some(7));
        assert_eq!(first_delay(busy("soon")), Some(0));
        assert_eq!(first_delay(busy("Sun, 06 Nov 1994 08:49:37 GMT")), Some(0));
        for too_long in ["21600", "18446744073709551615", "Fri, 01 Jan 2100 00:00:00 GMT"] {
            assert_eq!(first_delay(busy(too_long)), None, "{too_long}");
        }
        assert_eq!(first_delay(RegistryError::Denied), None);

        let mut backoff = Backoff::default();
        assert_eq!(std::iter::from_fn(|| backoff.next_delay(&busy("0"))).count(), 5);
    }
}
