//! Limits how much output the agent buffers, since that counts against the sandbox's memory.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Each budget is the sandbox's memory divided by this. It allows for output being copied twice
/// when it is sent.
const SHARE_OF_MEMORY: u64 = 8;

/// The budget for running commands, and for replies that the gateway has not read yet.
pub(crate) static COMMANDS: Budget = Budget::new();
/// The budget for running background processes. It is separate so that a server's log cannot use up
/// the budget for commands.
pub(crate) static PROCESSES: Budget = Budget::new();

pub(crate) struct Budget {
    limit: AtomicUsize,
    taken: AtomicUsize,
}

/// Bytes reserved from a [`Budget`]. Dropping the reservation releases them.
pub(crate) struct Reservation {
    budget: &'static Budget,
    bytes: usize,
}

pub(crate) fn fit_to(memory_bytes: u64) {
    for budget in [&COMMANDS, &PROCESSES] {
        budget.limit.store((memory_bytes / SHARE_OF_MEMORY) as usize, Relaxed);
    }
}

impl Budget {
    const fn new() -> Self {
        Self { limit: AtomicUsize::new(usize::MAX), taken: AtomicUsize::new(0) }
    }

    /// Returns how much output of finished work to keep: `most` bytes, or fewer in a small sandbox.
    pub(crate) fn limit_for_finished(&self, most: usize) -> usize {
        most.min(self.limit.load(Relaxed) / 4)
    }

    /// Reserves `bytes`, even if that exceeds the limit.
    pub(crate) fn take(&'static self, bytes: usize) -> Reservation {
        self.taken.fetch_add(bytes, Relaxed);
        Reservation { budget: self, bytes }
    }
}

impl Reservation {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns whether the reservation now has at least `bytes`.
    pub(crate) fn grow_to(&mut self, bytes: usize) -> bool {
        let Budget { limit, taken } = self.budget;
        let more = bytes.saturating_sub(self.bytes);
        let fits = more <= limit.load(Relaxed).saturating_sub(taken.load(Relaxed));
        if fits {
            taken.fetch_add(more, Relaxed);
            self.bytes += more;
        }
        fits
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.taken.fetch_sub(self.bytes, Relaxed);
    }
}
