//! Starts the processes that boot sandboxes and then keep them.
//!
//! A keeper needs a fifth of a start's time before it even reads its plan, so one is started ahead.

use std::{fs::File, io, path::PathBuf, process::Stdio, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sandgate_jail::{Failure, Plan, Task};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Child,
};

use super::{
    blocking::blocking,
    jail::{Jail, sealed},
};
use crate::AGENT;

/// So that making the next keeper does not compete with a new sandbox's first command.
const REPLACE_AFTER: Duration = Duration::from_millis(3);

pub(super) struct Keepers {
    jail: Arc<Jail>,
    /// What the paths in a plan are relative to.
    folder: PathBuf,
    agent: File,
    /// It ends when its standard input closes, as when the gateway does.
    spare: Mutex<Option<Child>>,
}

impl Keepers {
    pub(super) fn new(jail: Arc<Jail>, folder: PathBuf) -> io::Result<Arc<Self>> {
        let agent = sealed("sandgate-agent", AGENT)?;
        Ok(Arc::new(Self { jail, folder, agent, spare: Mutex::default() }))
    }

    /// Returns once the agent is about to run.
    pub(super) async fn boot(self: &Arc<Self>, plan: &Plan) -> io::Result<()> {
        let spare = self.spare.try_lock().and_then(|mut spare| spare.take());
        let mut keeper = match spare.and_then(still_running) {
            Some(spare) => spare,
            None => self.spawn().await?,
        };
        if let Some(mut stdin) = keeper.stdin.take() {
            // If this fails, the keeper has ended and says why.
            stdin.write_all(&serde_json::to_vec(plan)?).await.ok();
        }
        let mut complaint = String::new();
        if let Some(mut stderr) = keeper.stderr.take() {
            stderr.read_to_string(&mut complaint).await?;
        }
        tokio::spawn(async move { keeper.wait().await });
        tokio::spawn(self.clone().replace_spare());
        Failure::from_stderr(&complaint).map_or(Ok(()), |failure| Err(io::Error::other(failure)))
    }

    async fn replace_spare(self: Arc<Self>) -> io::Result<()> {
        tokio::time::sleep(REPLACE_AFTER).await;
        blocking(move || {
            // Held meanwhile, so that a burst of starts leaves one spare. A start that finds it held goes on.
            if let Some(mut spare) = self.spare.try_lock().filter(|spare| spare.is_none()) {
                *spare = Some(self.spawn_blocking()?);
            }
            Ok(())
        })
        .await
    }

    async fn spawn(self: &Arc<Self>) -> io::Result<Child> {
        let this = self.clone();
        blocking(move || this.spawn_blocking()).await
    }

    fn spawn_blocking(&self) -> io::Result<Child> {
        let mut keeper = self.jail.command(&self.folder, Task::Boot)?;
        keeper.stdin(Stdio::piped()).stdout(self.agent.try_clone()?).stderr(Stdio::piped()).spawn()
    }
}

fn still_running(mut keeper: Child) -> Option<Child> {
    matches!(keeper.try_wait(), Ok(None)).then_some(keeper)
}
