//! Stopping sandboxes. Any gateway can end the record, and one that can reach the machine then removes it.

use std::sync::Arc;

use derive_new::new;
use futures::{StreamExt, stream};
use sandgate_model::{Sandbox, SandboxId, State, lifecycle::Event};
use sandgate_store::{Filter, Page};

use super::{connections::Connections, machines::Machines, records::Records};
use crate::{Error, Result, auth::Caller, metering::Recorder, tasks::Tasks};

const STOPS_AT_ONCE: usize = 16;

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Stops {
    records: Arc<Records>,
    machines: Arc<Machines>,
    connections: Arc<Connections>,
    recorder: Arc<Recorder>,
    tasks: Tasks,
}

impl Stops {
    /// Stopping a sandbox that has ended changes nothing.
    pub async fn stop(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.records.get(caller, id).await?;
        if sandbox.state().has_ended() {
            return Ok(sandbox);
        }
        let stop = |this: Arc<Self>| async move {
            let timer = this.recorder.timer(&sandbox, "stop");
            this.connections.collect_busy_time(&sandbox).await;
            timer.finish(this.machines.apply(&sandbox.id, Event::Stop).await)
        };
        self.tasks.detach(self, stop).await
    }

    /// Stops the sandbox and keeps no files for a restart.
    pub async fn remove(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        let (caller, id) = (caller.clone(), id.clone());
        let remove = |this: Arc<Self>| async move {
            let stopped = this.stop(&caller, &id).await?;
            if stopped.kept_until().is_some() {
                this.discard(&caller, &id).await
            } else {
                Ok(stopped)
            }
        };
        self.tasks.detach(self, remove).await
    }

    /// Stops every sandbox that matches, and returns those that it stopped.
    pub async fn stop_all(
        self: &Arc<Self>,
        caller: &Caller,
        filter: Filter,
    ) -> Result<Vec<Sandbox>> {
        let states = vec![State::Queued, State::Starting, State::Running, State::Paused];
        let found = self.records.list(caller, Filter { states, ..filter }, &Page::ALL).await?;
        let caller = caller.clone();
        let stop_all = |this: Arc<Self>| async move {
            let (this, caller) = (&this, &caller);
            let stop = move |sandbox: Sandbox| async move { this.stop(caller, &sandbox.id).await };
            // Collected first, so that the rest are stopped even if one fails.
            let outcomes: Vec<_> =
                stream::iter(found).map(stop).buffered(STOPS_AT_ONCE).collect().await;
            outcomes.into_iter().collect()
        };
        self.tasks.detach(self, stop_all).await
    }

    /// Removes the files that a stopped sandbox kept for a restart. Its record and cost stay.
    pub async fn discard(&self, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        let timer = self.recorder.timer(&self.records.get(caller, id).await?, "discard");
        timer.finish(self.machines.apply(id, Event::Discard).await.and_then(|sandbox| {
            if sandbox.state().has_ended() {
                Ok(sandbox)
            } else {
                Err(Error::wrong_state(&sandbox))
            }
        }))
    }
}
