//! The idle and lifetime clocks, which count only the time in which the sandbox runs.
//!
//! Nothing tells a process that it was frozen. So time is added up tick by tick, and a tick that comes
//! very late counts as little more than one on time. While nothing is being timed, ticks are rare, since a
//! machine may hold a thousand agents.

use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use sandgate_link::calls::exit_status;
use tokio::{sync::Notify, time::Instant};

const TICK: Duration = Duration::from_millis(500);
const IDLE_TICK: Duration = Duration::from_secs(10);
/// How late a tick may come and still count in full.
const SLACK: Duration = Duration::from_millis(250);

pub(crate) struct Clock {
    state: Mutex<State>,
    /// Cuts a long tick short.
    roused: Notify,
}

struct State {
    /// The length of the tick that is under way.
    tick: Duration,
    last_tick: Instant,
    time_at_last_tick: Duration,
    in_flight: usize,
    sleepers: usize,
    last_active: Duration,
    /// Time with something in flight up to `counted_until`, less what has been collected.
    busy_time: Duration,
    counted_until: Duration,
    idle_limit: Duration,
    end_of_life: Duration,
}

impl State {
    fn now(&self) -> Duration {
        self.time_at_last_tick + self.last_tick.elapsed().min(self.tick + SLACK)
    }

    fn begin_tick(&mut self, length: Duration) {
        (self.time_at_last_tick, self.last_tick, self.tick) = (self.now(), Instant::now(), length);
    }

    /// A freeze counts as one tick, so that is never more than a small share of the time left.
    fn next_tick(&self) -> Duration {
        if self.sleepers > 0 || self.idle_for() < TICK {
            return TICK;
        }
        let until_idle = self.idle_limit.saturating_sub(self.idle_for());
        (until_idle.min(self.end_of_life.saturating_sub(self.now())) / 32).clamp(TICK, IDLE_TICK)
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
        let state = State {
            tick: TICK,
            last_tick: Instant::now(),
            time_at_last_tick: Duration::ZERO,
            in_flight: 0,
            sleepers: 0,
            last_active: Duration::ZERO,
            busy_time: Duration::ZERO,
            counted_until: Duration::ZERO,
            idle_limit: deadline.unwrap_or(Duration::MAX),
            end_of_life: Duration::MAX,
        };
        Self { state: Mutex::new(state), roused: Notify::new() }
    }

    /// The state, with short ticks from now on.
    fn rouse(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.tick > TICK {
            state.begin_tick(TICK);
            self.roused.notify_one();
        }
        state
    }

    pub(crate) fn limit(&self, idle: Duration, lifetime_left: Duration) {
        let mut state = self.rouse();
        state.idle_limit = idle;
        state.end_of_life = state.now().saturating_add(lifetime_left);
    }

    /// Holds the idle clock at zero until the guard is dropped.
    pub(crate) fn busy(&self) -> Busy<'_> {
        let mut state = self.rouse();
        state.count_busy_time();
        state.in_flight += 1;
        Busy(self)
    }

    pub(crate) fn collect_busy_time(&self) -> Duration {
        let mut state = self.state.lock();
        state.count_busy_time();
        std::mem::take(&mut state.busy_time)
    }

    pub(crate) fn idle_for(&self) -> Duration {
        self.state.lock().idle_for()
    }

    /// Sleeps for `duration` of running time, so that a pause does not use up a command's timeout.
    pub(crate) async fn sleep(&self, duration: Option<Duration>) {
        let Some(duration) = duration else { return std::future::pending().await };
        self.rouse().sleepers += 1;
        let _counted = Sleeper(self);
        let now = || self.state.lock().now();
        let end = now().saturating_add(duration);
        while now() < end {
            tokio::time::sleep(end.saturating_sub(now())).await;
        }
    }

    /// Gives up on `work` after `limit` of running time.
    pub(crate) async fn within<T>(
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

    /// Drives the clocks until one passes its limit, and gives the status to exit with.
    pub(crate) async fn run_out(&self) -> i32 {
        loop {
            let tick = self.state.lock().tick;
            tokio::time::timeout(tick, self.roused.notified()).await.ok();
            let mut state = self.state.lock();
            let next = state.next_tick();
            state.begin_tick(next);
            if state.now() >= state.end_of_life {
                return exit_status::LIFETIME;
            }
            if state.idle_for() > state.idle_limit {
                return exit_status::IDLE;
            }
        }
    }
}

struct Sleeper<'a>(&'a Clock);

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.0.state.lock().sleepers -= 1;
    }
}

pub(crate) struct Busy<'a>(&'a Clock);

impl Busy<'_> {
    /// Makes a closure take the guard along.
    pub(crate) fn hold(&self) {}
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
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
    const LONGEST_TICK: Duration = TICK.saturating_add(SLACK);

    #[tokio::test(start_paused = true)]
    async fn work_in_flight_holds_off_the_idle_limit_but_not_the_lifetime() {
        let (clock, started) = (Clock::new(None), Instant::now());
        clock.limit(MINUTE, 10 * MINUTE);
        let _busy = clock.busy();
        assert_eq!(clock.run_out().await, exit_status::LIFETIME);
        assert_eq!(started.elapsed(), 10 * MINUTE);
    }

    #[tokio::test(start_paused = true)]
    async fn a_freeze_does_not_count() {
        let clock = Clock::new(Some(MINUTE));
        advance(60 * MINUTE).await;
        assert!(timeout(MINUTE - 2 * LONGEST_TICK, clock.run_out()).await.is_err());
        assert_eq!(timeout(4 * LONGEST_TICK, clock.run_out()).await, Ok(exit_status::IDLE));
    }

    #[tokio::test(start_paused = true)]
    async fn ticks_are_long_only_while_nothing_is_timed() {
        let clock = Clock::new(Some(60 * MINUTE));
        let tick_after_a_minute = async || {
            assert!(timeout(MINUTE, clock.run_out()).await.is_err());
            clock.state.lock().tick
        };
        assert_eq!(tick_after_a_minute().await, IDLE_TICK);
        assert_eq!(clock.idle_for(), MINUTE);
        let with_a_sleeper = clock.within(Some(2 * MINUTE), tick_after_a_minute());
        assert_eq!(with_a_sleeper.await, Some(TICK));
        assert_eq!(tick_after_a_minute().await, IDLE_TICK);
        let _busy = clock.busy();
        assert_eq!(clock.state.lock().tick, TICK);
    }
}
