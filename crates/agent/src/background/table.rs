//! The processes that the agent remembers.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use sandgate_link::{Refusal, RefusalKind, calls::Selector};

use super::Job;
use crate::buffers;

const RUNNING_LIMIT: usize = 256;
const ENDED_KEPT: usize = 1024;
/// The sandbox's memory pays for this. Past it, the earliest to end keep only their exit status.
const ENDED_OUTPUT_KEPT: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct Table(Mutex<Jobs>);

#[derive(Default)]
struct Jobs {
    running: Vec<Arc<Job>>,
    /// In the order in which they ended.
    ended: VecDeque<Arc<Job>>,
}

impl Table {
    pub(super) fn check_room(&self) -> Result<(), Refusal> {
        if self.0.lock().running.len() < RUNNING_LIMIT {
            return Ok(());
        }
        let message = format!("the sandbox already runs {RUNNING_LIMIT} background processes");
        Err(Refusal::new(RefusalKind::LimitReached, message))
    }

    pub(super) fn add(&self, job: Arc<Job>) {
        self.0.lock().running.push(job);
    }

    pub(super) fn retire(&self, job: &Arc<Job>) {
        let mut jobs = self.0.lock();
        jobs.running.retain(|other| !Arc::ptr_eq(other, job));
        if jobs.ended.len() == ENDED_KEPT {
            jobs.ended.pop_front();
        }
        jobs.ended.push_back(job.clone());
        let mut held = 0;
        for job in jobs.ended.iter().rev() {
            held += job.transcript.held();
            if held > buffers::PROCESSES.for_ended(ENDED_OUTPUT_KEPT) {
                job.transcript.release();
            }
        }
    }

    /// Of several that match, the latest that runs, or else the last to end.
    pub(super) fn find(&self, selector: &Selector) -> Result<Arc<Job>, Refusal> {
        let jobs = self.0.lock();
        let found = jobs.ended.iter().chain(&jobs.running).rfind(|job| match selector {
            Selector::Id(id) => job.id == *id,
            Selector::Pid(pid) => job.pid() == Some(*pid),
            Selector::Tag(tag) => job.spec.tag.as_ref() == Some(tag),
        });
        let missing = || Refusal::new(RefusalKind::NotFound, format!("no process has {selector}"));
        found.cloned().ok_or_else(missing)
    }

    pub(super) fn all(&self) -> Vec<Arc<Job>> {
        let jobs = self.0.lock();
        let mut all: Vec<_> = jobs.ended.iter().chain(&jobs.running).cloned().collect();
        all.sort_by_key(|job| job.started_at);
        all
    }
}
