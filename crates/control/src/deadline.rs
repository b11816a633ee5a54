//! Deadlines, which end or pause a sandbox however busy it is.
//!
//! Whenever a deadline is set, the idle timeout becomes the time that is left. So the agent still ends
//! the sandbox if no gateway does, and no more money is reserved than the sandbox can spend.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use sandgate_model::{EndReason, Keeps, Sandbox, SandboxId, State};

use crate::{Caller, Control, Error, Handle, Resend, Result, Upload, checks::next_check, now};

/// How long a sandbox runs after a call has woken it.
const AWAKE_FOR: Duration = Duration::from_secs(300);

/// How long from now a sandbox is to run.
#[derive(Clone, Copy)]
pub enum TimeLeft {
    Exactly(Duration),
    AtLeast(Duration),
}

impl Control {
    /// Fails unless the sandbox runs. Its maximum lifetime still bounds it.
    pub async fn set_deadline(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        left: TimeLeft,
    ) -> Result<Sandbox> {
        let seen = self.running(caller, id).await?;
        self.detached(|control| async move {
            let timer = control.recorder.timer(&seen, "set_deadline");
            timer.finish(control.move_deadline(seen, left).await)
        })
        .await
    }

    /// Has the sandbox run for at least this long, resuming it if need be. Says whether it was resumed.
    pub async fn keep_running(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        left: Duration,
    ) -> Result<(Sandbox, bool)> {
        match self.set_deadline(caller, id, TimeLeft::AtLeast(left)).await {
            Err(Error::WrongState { state: State::Paused, .. }) => {}
            running => return Ok((running?, false)),
        }
        Ok((self.resume_for(caller, id, left).await?, true))
    }

    /// `None` keeps it for as long as the operator allows.
    pub async fn keep_paused_for(
        &self,
        caller: &Caller,
        id: &SandboxId,
        time: Option<Duration>,
    ) -> Result<()> {
        self.get(caller, id).await?;
        let change = |sandbox: &mut Sandbox| {
            sandbox.terms.keep_paused_for = time;
            if sandbox.state == State::Paused {
                sandbox.check_at = Some(self.paused_until(sandbox));
            }
        };
        let changed = self.update(id, change).await?;
        if changed.state.has_ended() { Err(Error::wrong_state(&changed)) } else { Ok(()) }
    }

    /// When a sandbox that is paused ends.
    pub fn paused_until(&self, sandbox: &Sandbox) -> Timestamp {
        let asked = sandbox.terms.keep_paused_for.unwrap_or(Duration::MAX);
        sandbox.state_since + asked.min(self.settings.retention_s.0)
    }

    /// Refuses a sandbox whose backend would lose more in a pause than the caller expects.
    pub fn check_pause_keeps(&self, sandbox: &Sandbox, least: Keeps) -> Result<()> {
        let site = self.site(&sandbox.placement.backend)?;
        let enough = site.capabilities.pause >= Some(least);
        enough.then_some(()).ok_or_else(|| site.unsupported(pause_keeping(least)))
    }

    pub(crate) async fn wake_for_call(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
    ) -> Result<()> {
        self.resume_for(caller, id, AWAKE_FOR).await.map(drop)
    }

    /// Pauses or ends a sandbox whose deadline has passed.
    pub(crate) async fn enforce_deadline(self: &Arc<Self>, seen: &Sandbox) -> Result<Sandbox> {
        let mut detail = "its timeout ran out".to_owned();
        if seen.terms.pause_at_deadline {
            let _exclusive = self.machine_locks.lock(seen.id.clone()).await;
            let sandbox = self.load(&seen.id).await?;
            // It may have been paused and resumed since.
            if sandbox.state_since != seen.state_since {
                return Ok(sandbox);
            }
            match self.pause_machine(sandbox).await {
                Err(Error::OverQuota(cause)) => {
                    detail += &format!(", and it could not be paused: {cause}")
                }
                paused => return paused,
            }
        }
        self.end(seen, EndReason::Lifetime, Some(detail), now()).await
    }

    async fn resume_for(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        time: Duration,
    ) -> Result<Sandbox> {
        let change = |sandbox: &mut Sandbox| {
            if sandbox.state == State::Paused && sandbox.terms.run_for.is_some() {
                self.allow(sandbox, Duration::ZERO, time);
            }
        };
        self.update(id, change).await?;
        self.resume(caller, id).await
    }

    async fn move_deadline(self: &Arc<Self>, seen: Sandbox, left: TimeLeft) -> Result<Sandbox> {
        // So that the agent hears of two changes in the order in which the row took them.
        let _turn = self.deadline_locks.lock(seen.id.clone()).await;
        let (mut moved, mut too_late) = (false, false);
        let change = |sandbox: &mut Sandbox| {
            let (now, before) = (now(), sandbox.time_to_deadline(now()));
            // Once a deadline has passed it stays, since a replica may already be enforcing it.
            too_late = before == Some(Duration::ZERO);
            let left = match left {
                TimeLeft::Exactly(left) => Some(left),
                TimeLeft::AtLeast(left) => before.filter(|before| *before < left).map(|_| left),
            };
            if let Some(left) = left.filter(|_| sandbox.state == State::Running && !too_late) {
                let ran = now.duration_since(sandbox.state_since).try_into().unwrap_or_default();
                self.allow(sandbox, ran, left);
                sandbox.check_at = Some(next_check(sandbox, Duration::ZERO));
                sandbox.reserve(now, Duration::ZERO);
                moved = true;
            }
        };
        let mut sandbox = self.update(&seen.id, change).await?;
        if moved {
            let configure = self.configuration(&sandbox, Default::default());
            let handle = Handle::new(self, self.live(sandbox.clone())?);
            handle.send(configure, Resend::Freely, Upload::None).await.map(drop)?;
        } else if too_late {
            sandbox = self.enforce_deadline(&sandbox).await?;
        }
        if sandbox.state == State::Running {
            Ok(sandbox)
        } else {
            Err(Error::wrong_state(&sandbox))
        }
    }

    fn allow(&self, sandbox: &mut Sandbox, ran: Duration, left: Duration) {
        sandbox.terms.run_for = Some(ran + left);
        sandbox.spec.idle_timeout = left.min(self.settings.max_idle_timeout_s.0);
    }
}

pub(crate) fn pause_keeping(least: Keeps) -> &'static str {
    match least {
        Keeps::Processes => "pause a sandbox with its processes",
        Keeps::Files | Keeps::Workspace => "pause a sandbox with all of its files",
    }
}
