//! Deadlines, which end or pause a sandbox however busy it is.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_backends::KeyedMutex;
use sandgate_link::LinkError;
use sandgate_model::{
    Sandbox, SandboxId, State,
    lifecycle::{Effect, Event, TimeLeft},
};

use super::{
    connections::{Connections, require_running},
    machines::Machines,
    pauses::Pauses,
    records::Records,
};
use crate::{
    Error, Result, auth::Caller, metering::Recorder, retry::Tries, settings::Settings, tasks::Tasks,
};

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Deadlines {
    records: Arc<Records>,
    machines: Arc<Machines>,
    connections: Arc<Connections>,
    pauses: Arc<Pauses>,
    recorder: Arc<Recorder>,
    settings: Arc<Settings>,
    tasks: Tasks,
    /// Makes the agent hear of two changes in the order in which the record took them.
    #[new(default)]
    locks: KeyedMutex<SandboxId>,
}

impl Deadlines {
    /// Fails unless the sandbox runs. Its maximum lifetime still applies.
    pub async fn set(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        left: TimeLeft,
    ) -> Result<Sandbox> {
        let seen = self.records.running(caller, id).await?;
        let set = |this: Arc<Self>| async move {
            let timer = this.recorder.timer(&seen, "set_deadline");
            timer.finish(this.apply(&seen.id, left).await)
        };
        self.tasks.detach(self, set).await
    }

    /// Has the sandbox run for at least this long, resuming it if need be. Says whether it was resumed.
    pub async fn keep_running(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        left: Duration,
    ) -> Result<(Sandbox, bool)> {
        match self.set(caller, id, TimeLeft::AtLeast(left)).await {
            Err(Error::WrongState { state: State::Paused, .. }) => {}
            running => return Ok((running?, false)),
        }
        self.records.apply(id, Event::RunAfterResumeFor(left)).await?;
        Ok((self.pauses.resume(caller, id).await?, true))
    }

    /// `None` keeps the sandbox for as long as the operator allows.
    pub async fn keep_paused_for(
        &self,
        caller: &Caller,
        id: &SandboxId,
        time: Option<Duration>,
    ) -> Result<()> {
        self.records.get(caller, id).await?;
        let (sandbox, _) = self.records.apply(id, Event::KeepPausedFor(time)).await?;
        if sandbox.state().has_ended() { Err(Error::wrong_state(&sandbox)) } else { Ok(()) }
    }

    async fn apply(&self, id: &SandboxId, left: TimeLeft) -> Result<Sandbox> {
        let _exclusive = self.locks.lock(id.clone()).await;
        // Only a gateway that can tell the agent may change the record.
        self.connections.entry(id).await?;
        let (sandbox, effect) = self.records.apply(id, Event::SetDeadline(left)).await?;
        if effect != Some(Effect::Configure) {
            return require_running(self.machines.carry_out((sandbox, effect)).await?);
        }
        let (mut tries, configure) = (Tries::new(), self.settings.configure(&sandbox, None));
        loop {
            let entry = self.connections.entry(id).await?;
            let link = self.connections.link(&entry).await?;
            match entry.retired.run_until_cancelled(link.call(&configure)).await {
                Some(Err(LinkError::Dropped(_))) if tries.allow_another() => Tries::pause().await,
                Some(answer) => return Ok(answer.and(Ok(sandbox))?),
                None => {}
            }
        }
    }
}
