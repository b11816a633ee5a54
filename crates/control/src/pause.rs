//! Pausing, resuming and restarting.

use std::sync::Arc;

use sandgate_backends::Health;
use sandgate_model::{EndReason, MachineState, Sandbox, SandboxId, State};

use crate::{
    Caller, Control, Error, Result, journey::Work, now, quotas::Kept, routing::Candidate,
    site::machine_of,
};

impl Control {
    /// Pausing one that is paused changes nothing.
    pub async fn pause(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.settled(caller, id, None).await?;
        let site = self.site_of(&sandbox)?;
        site.capabilities.pause.ok_or_else(|| site.unsupported("pause a sandbox"))?;
        self.detached(|control| async move {
            let _exclusive = control.machine_locks.lock(sandbox.id.clone()).await;
            control.pause_machine(control.load(&sandbox.id).await?).await
        })
        .await
    }

    /// Takes the row as it is under the machine's lock.
    pub(crate) async fn pause_machine(&self, mut sandbox: Sandbox) -> Result<Sandbox> {
        let timer = self.recorder.timer(&sandbox, "pause");
        let paused = async {
            if sandbox.state == State::Running {
                let _claim = self.claim(sandbox.owner.as_deref(), Kept::Paused).await?;
                self.site_of(&sandbox)?.backend.pause(&machine_of(&sandbox)).await?;
                sandbox = self.record_pause(&sandbox, None).await?;
            }
            match sandbox.state {
                State::Paused => Ok(sandbox),
                _ => Err(Error::wrong_state(&sandbox)),
            }
        };
        timer.finish(paused.await)
    }

    /// Returns once it runs. Resuming one that runs changes nothing.
    pub async fn resume(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        self.wake(caller, id, |sandbox| sandbox.state == State::Paused).await?;
        self.running(caller, id).await
    }

    /// Brings back a stopped sandbox that kept its files. Like [`Control::start`], it does not wait.
    pub async fn restart(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Sandbox> {
        let halted = |sandbox: &Sandbox| sandbox.machine == MachineState::Halted;
        match self.wake(caller, id, halted).await? {
            (sandbox, true) => Ok(sandbox),
            (sandbox, false) if !sandbox.state.has_ended() => Err(Error::wrong_state(&sandbox)),
            (sandbox, false) => Err(match self.site_of(&sandbox)? {
                site if site.capabilities.halt.is_none() => site.unsupported("restart a sandbox"),
                _ => Error::Conflict(format!("sandbox {id} has ended and its files were not kept")),
            }),
        }
    }

    /// Starts the machine again, at today's price, if the sandbox is `asleep`. Says whether it was.
    async fn wake(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        asleep: fn(&Sandbox) -> bool,
    ) -> Result<(Sandbox, bool)> {
        let seen = self.get(caller, id).await?;
        let own =
            vec![Candidate::new(self.site_of(&seen)?, seen.spec.resources, "its files are there")];
        let id = id.clone();
        self.detached(|control| async move {
            let _exclusive = control.machine_locks.lock(id.clone()).await;
            let (admitted, woken) =
                control.admit_stored(&id, &own, |sandbox| asleep(sandbox)).await?;
            let sandbox = admitted.sandbox.clone();
            if woken {
                control.boot_in_background(admitted, own, Work::Resume);
            }
            Ok((sandbox, woken))
        })
        .await
    }

    /// After a resume that failed, and may have got half way.
    pub(crate) async fn pause_again(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        cause: String,
    ) -> Result<()> {
        let (backend, machine) = (&self.site_of(sandbox)?.backend, machine_of(sandbox));
        let ending = match backend.inspect(&machine).await {
            Ok(Health::Gone) => Some((EndReason::BackendLost, cause.clone())),
            Ok(Health::Ended { reason: reason @ EndReason::Evicted, detail, .. }) => {
                Some((reason, detail))
            }
            _ => None,
        };
        if let Some((reason, detail)) = ending {
            return self.end(sandbox, reason, Some(detail), now()).await.map(drop);
        }
        if let Err(error) = backend.pause(&machine).await {
            tracing::warn!(sandbox = %sandbox.id, %error, "could not be paused again");
        }
        self.record_pause(sandbox, Some(format!("it could not be resumed: {cause}")))
            .await
            .map(drop)
    }

    /// Does nothing if the sandbox has changed state since it was `seen`.
    pub(crate) async fn record_pause(
        &self,
        seen: &Sandbox,
        detail: Option<String>,
    ) -> Result<Sandbox> {
        let pause = |sandbox: &mut Sandbox| {
            if (sandbox.state, sandbox.state_since) == (seen.state, seen.state_since) {
                sandbox.enter(State::Paused, now());
                sandbox.detail.clone_from(&detail);
                sandbox.check_at = Some(self.paused_until(sandbox));
            }
        };
        let paused = self.update_persistently(&seen.id, pause).await;
        self.links.retire(&seen.id);
        paused
    }
}
