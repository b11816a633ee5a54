//! The table of running and recently ended background processes.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use sandgate_link::{Refusal, RefusalKind, calls::Selector};

use super::Job;
use crate::buffers;

const RUNNING_LIMIT: usize = 256;
const MAX_ENDED: usize = 1024;
/// This counts against the sandbox's memory. Above it, the processes that ended first lose their
/// output and keep only their exit status.
const MAX_ENDED_OUTPUT_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct ProcessTable(Mutex<Jobs>);

#[derive(Default)]
struct Jobs {
    running: Vec<Arc<Job>>,
    /// These are in the order in which they ended.
    ended: VecDeque<Arc<Job>>,
}

impl ProcessTable {
    pub(super) fn check_capacity(&self) -> Result<(), Refusal> {
        if self.0.lock().running.len() < RUNNING_LIMIT {
            return Ok(());
        }
        let message = format!("the sandbox already runs {RUNNING_LIMIT} background processes");
        Err(Refusal::new(RefusalKind::LimitReached, message))
    }

    pub(super) fn add(&self, job: Arc<Job>) {
        self.0.lock().running.push(job);
    }

    pub(super) fn mark_ended(&self, job: &Arc<Job>) {
        let mut jobs = self.0.lock();
        jobs.running.retain(|other| !Arc::ptr_eq(other, job));
        if jobs.ended.len() == MAX_ENDED {
            jobs.ended.pop_front();
        }
        jobs.ended.push_back(job.clone());
        let mut held = 0;
        for job in jobs.ended.iter().rev() {
            held += job.output_buffer.held();
            if held > buffers::PROCESSES.limit_for_finished(MAX_ENDED_OUTPUT_BYTES) {
                job.output_buffer.release();
            }
        }
    }

    /// If several processes match, returns the newest running process, or else the last to have
    /// ended.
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
