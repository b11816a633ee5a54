//! Bounds the output that the agent holds, since the sandbox's own memory pays for it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Each budget is this part of the sandbox's memory. Output is copied twice on its way out.
const SHARE_OF_MEMORY: u64 = 8;

/// For commands that run, and for replies that the gateway has not read yet.
pub(crate) static COMMANDS: Budget = Budget::new();
/// For background processes that run. It is apart, so that a server's log takes nothing from commands.
pub(crate) static PROCESSES: Budget = Budget::new();

pub(crate) struct Budget {
    limit: AtomicUsize,
    taken: AtomicUsize,
}

/// A part of a [`Budget`], which is given back when this is dropped.
pub(crate) struct Lease {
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

    /// How much to keep of the output of what has ended: `most`, or less in a small sandbox.
    pub(crate) fn for_ended(&self, most: usize) -> usize {
        most.min(self.limit.load(Relaxed) / 4)
    }

    /// Takes `bytes`, even past the limit.
    pub(crate) fn take(&'static self, bytes: usize) -> Lease {
        self.taken.fetch_add(bytes, Relaxed);
        Lease { budget: self, bytes }
    }
}

impl Lease {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Says whether the lease now has at least `bytes`.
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

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.taken.fetch_sub(self.bytes, Relaxed);
    }
}
