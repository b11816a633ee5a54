//! The idle and lifetime clocks. They count only running time, which excludes time spent paused.
//!
//! A process is not told that it was frozen. So time is added up tick by tick, and each tick counts
//! for at most `LONGEST_TICK`, however late it comes.

use std::time::Duration;

use parking_lot::Mutex;
use sandgate_link::calls::exit_status;
use tokio::time::Instant;

pub(crate) const TICK: Duration = Duration::from_millis(500);
const LONGEST_TICK: Duration = Duration::from_millis(750);

pub(crate) struct Clock(Mutex<State>);

struct State {
    last_tick: Instant,
    time_at_last_tick: Duration,
    in_flight: usize,
    last_active: Duration,
    /// The time up to `counted_until` during which work was in flight, minus what has been
    /// collected.
    busy_time: Duration,
    counted_until: Duration,
    idle_limit: Duration,
    end_of_life: Duration,
}

impl State {
    fn now(&self) -> Duration {
        self.time_at_last_tick + self.last_tick.elapsed().min(LONGEST_TICK)
    }

    fn count_busy_time(&mut self) {
        let now = self.now();
        if self.in_flight > 0 {
            self.busy_time += now.saturating_sub(self.counted_until);
        }
        self.counted_until = now;
    }

    fn idle_for(&self) -> Duration {
        if self.in_flight > 0 {
            Duration::ZERO
        } else {
            self.now().saturating_sub(self.last_active)
        }
    }
}

impl Clock {
    pub(crate) fn new(deadline: Option<Duration>) -> Self {
        Self(Mutex::new(State {
            last_tick: Instant::now(),
            time_at_last_tick: Duration::ZERO,
            in_flight: 0,
            last_active: Duration::ZERO,
            busy_time: Duration::ZERO,
            counted_until: Duration::ZERO,
            idle_limit: deadline.unwrap_or(Duration::MAX),
            end_of_life: Duration::MAX,
        }))
    }

    pub(crate) fn limit(&self, idle: Duration, lifetime_left: Duration) {
        let mut state = self.0.lock();
        state.idle_limit = idle;
        state.end_of_life = state.now().saturating_add(lifetime_left);
    }

    /// Holds the idle clock at zero until the guard is dropped.
    pub(crate) fn busy(&self) -> BusyGuard<'_> {
        let mut state = self.0.lock();
        state.count_busy_time();
        state.in_flight += 1;
        BusyGuard(self)
    }

    pub(crate) fn collect_busy_time(&self) -> Duration {
        let mut state = self.0.lock();
        state.count_busy_time();
        std::mem::take(&mut state.busy_time)
    }

    pub(crate) fn idle_for(&self) -> Duration {
        self.0.lock().idle_for()
    }

    /// Sleeps for `duration` of running time, so that a pause does not use up a command's timeout.
    pub(crate) async fn sleep(&self, duration: Option<Duration>) {
        let Some(duration) = duration else { return std::future::pending().await };
        let now = || self.0.lock().now();
        let end = now().saturating_add(duration);
        while now() < end {
            tokio::time::sleep(end.saturating_sub(now())).await;
        }
    }

    /// Returns `None` if `work` takes longer than `limit` of running time.
    pub(crate) async fn timeout<T>(
        &self,
        limit: Option<Duration>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        tokio::select! {
            biased;
            result = work => Some(result),
            () = self.sleep(limit) => None,
        }
    }

    /// Advances the clocks until either passes its limit, and returns the status for the agent to
    /// exit with.
    pub(crate) async fn run_until_expired(&self, mut each_tick: impl FnMut()) -> i32 {
        loop {
            tokio::time::sleep(TICK).await;
            each_tick();
            let mut state = self.0.lock();
            (state.time_at_last_tick, state.last_tick) = (state.now(), Instant::now());
            if state.now() >= state.end_of_life {
                return exit_status::LIFETIME;
            }
            if state.idle_for() > state.idle_limit {
                return exit_status::IDLE;
            }
        }
    }
}

pub(crate) struct BusyGuard<'a>(&'a Clock);

impl BusyGuard<'_> {
    /// Does nothing. Calling it in a `move` closure makes the closure own the guard.
    pub(crate) fn hold(&self) {}
}

impl Drop for BusyGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.count_busy_time();
        state.in_flight -= 1;
        state.last_active = state.now();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, timeout};

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn work_in_flight_holds_off_the_idle_limit_but_not_the_lifetime() {
        let (clock, started) = (Clock::new(None), Instant::now());
        clock.limit(MINUTE, 10 * MINUTE);
        let _busy = clock.busy();
        assert_eq!(clock.run_until_expired(|| ()).await, exit_status::LIFETIME);
        assert_eq!(started.elapsed(), 10 * MINUTE);
    }

    #[tokio::test(start_paused = true)]
    async fn a_freeze_does_not_count() {
        let clock = Clock::new(Some(MINUTE));
        advance(60 * MINUTE).await;
        assert!(timeout(MINUTE - 2 * LONGEST_TICK, clock.run_until_expired(|| ())).await.is_err());
        assert_eq!(
            timeout(4 * LONGEST_TICK, clock.run_until_expired(|| ())).await,
            Ok(exit_status::IDLE)
        );
    }
}
