//! Pausing, resuming and restarting.

use std::sync::Arc;

use derive_new::new;
use sandgate_model::{Keeps, Phase, Sandbox, SandboxId, Start};

use super::{launcher::Launcher, machines::Machines, records::Records};
use crate::{
    Error, Result,
    auth::Caller,
    backends::Backends,
    scheduler::{Admission, Candidate, pause_keeping},
    tasks::Tasks,
};

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Pauses {
    records: Arc<Records>,
    machines: Arc<Machines>,
    backends: Arc<Backends>,
    admission: Arc<Admission>,
    launcher: Arc<Launcher>,
    tasks: Tasks,
}

impl Pauses {
    /// Refuses a backend whose pause keeps less than `least`. Pausing a paused sandbox changes nothing.
    pub async fn pause(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        least: Keeps,
    ) -> Result<Sandbox> {
        let seen = self.records.settled(caller, id, None).await?;
        let backend = self.backends.of(&seen)?;
        backend.require(backend.capabilities.pause >= Some(least), pause_keeping(least))?;
        let pause = |this: Arc<Self>| async move {
            let _exclusive = this.machines.lock(&seen.id).await;
            let mut sandbox = this.records.load(&seen.id).await?;
            if sandbox.phase == Phase::Running {
                sandbox = this.machines.pause(&sandbox).await?.0;
            }
            if sandbox.phase == Phase::Paused {
                Ok(sandbox)
            } else {
                Err(Error::wrong_state(&sandbox))
            }
        };
        self.tasks.detach(self, pause).await
    }

    /// Returns once the sandbox runs. Resuming a running sandbox changes nothing.
    pub async fn resume(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        self.start_again(caller, id, Start::Resume).await?;
        self.records.running(caller, id).await
    }

    /// Boots a stopped sandbox that kept its files. Returns as soon as the start is on record.
    pub async fn restart(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        match self.start_again(caller, id, Start::Restart).await? {
            (sandbox, true) => Ok(sandbox),
            (sandbox, false) if !sandbox.state().has_ended() => Err(Error::wrong_state(&sandbox)),
            (sandbox, false) => {
                let backend = self.backends.of(&sandbox)?;
                backend.require(backend.capabilities.halt.is_some(), "restart a sandbox")?;
                Err(Error::Conflict(format!("sandbox {id} has ended and its files were not kept")))
            }
        }
    }

    /// Begins this `start` at today's price, if the sandbox's phase allows it. Says whether it did.
    async fn start_again(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        start: Start,
    ) -> Result<(Sandbox, bool)> {
        let seen = self.records.get(caller, id).await?;
        let backend = self.backends.of(&seen)?.clone();
        let own = vec![Candidate::new(backend, seen.spec.resources, "its files are there")];
        let begin = |this: Arc<Self>| async move {
            let _exclusive = this.machines.lock(&seen.id).await;
            let has_not_begun = |stored: &mut Sandbox| stored.phase.start().is_none();
            let (admitted, began) =
                this.admission.admit_stored(&seen.id, start, &own, has_not_begun).await?;
            let sandbox = admitted.sandbox.clone();
            if began {
                this.launcher.launch(admitted, own, None);
            }
            Ok((sandbox, began))
        };
        self.tasks.detach(self, begin).await
    }
}
