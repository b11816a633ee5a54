//! Starts keepers. A keeper is the helper process that boots a sandbox and then supervises it from
//! outside.
//!
//! A keeper spends a fifth of a sandbox's start time on setup before it reads its plan, so a spare
//! keeper is started in advance.

use std::{fs::File, io, path::PathBuf, process::Stdio, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sandgate_jail::{Failure, Plan, Task};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Child,
};

use super::{
    blocking::blocking,
    jail::{Jail, sealed_memfd},
};
use crate::AGENT;

/// The next spare keeper is started after this delay, so that it does not compete with the new
/// sandbox's first command.
const REPLACE_AFTER: Duration = Duration::from_millis(3);

pub(super) struct KeeperLauncher {
    jail: Arc<Jail>,
    /// The folder that the paths in a plan are relative to.
    folder: PathBuf,
    agent: File,
    /// The spare keeper exits when its standard input closes, which happens when the gateway exits.
    spare: Mutex<Option<Child>>,
}

impl KeeperLauncher {
    pub(super) fn new(jail: Arc<Jail>, folder: PathBuf) -> io::Result<Arc<Self>> {
        let agent = sealed_memfd("sandgate-agent", AGENT)?;
        Ok(Arc::new(Self { jail, folder, agent, spare: Mutex::default() }))
    }

    /// Boots a sandbox, and returns once its sandbox agent is about to run.
    pub(super) async fn boot(self: &Arc<Self>, plan: &Plan) -> io::Result<()> {
        let spare = self.spare.try_lock().and_then(|mut spare| spare.take());
        let mut keeper = match spare.and_then(still_running) {
            Some(spare) => spare,
            None => self.spawn().await?,
        };
        if let Some(mut stdin) = keeper.stdin.take() {
            // If the write fails, the keeper has exited and its standard error gives the reason.
            stdin.write_all(&serde_json::to_vec(plan)?).await.ok();
        }
        let mut error_output = String::new();
        if let Some(mut stderr) = keeper.stderr.take() {
            stderr.read_to_string(&mut error_output).await?;
        }
        tokio::spawn(async move { keeper.wait().await });
        tokio::spawn(self.clone().replace_spare());
        Failure::from_stderr(&error_output).map_or(Ok(()), |failure| Err(io::Error::other(failure)))
    }

    async fn replace_spare(self: Arc<Self>) -> io::Result<()> {
        tokio::time::sleep(REPLACE_AFTER).await;
        blocking(move || {
            // Hold the lock while spawning, so that a burst of starts leaves only one spare. A
            // start that finds the lock taken spawns its own keeper.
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
