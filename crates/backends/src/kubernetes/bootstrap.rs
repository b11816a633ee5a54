//! Waits for a sandbox's pod to run, and starts the sandbox agent in it.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use sandgate_model::SandboxId;
use tokio::time::{sleep, timeout};

use super::{
    agent,
    error::StartFailure,
    objects::Objects,
    observer::Observer,
    seen::{self, Seen, Stage},
};
use crate::{BackendError, ErrorKind, Health, Progress, error::Result};

/// A pod that can be watched, but takes no agent this many times, never will.
const DELIVERY_ATTEMPTS: u32 = 5;
const DELIVERY_PAUSE: Duration = Duration::from_millis(300);
/// After this long without room, the caller decides whether to go on waiting or to go elsewhere.
const CAPACITY_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Bootstrapper {
    pub pods: Api<Pod>,
    pub objects: Arc<Objects>,
    pub observer: Arc<Observer>,
    /// Whether the cluster may add a node for a pod that fits none of the present ones.
    pub autoscaled: bool,
}

impl Bootstrapper {
    /// Gives a suspended `Sandbox` a new pod, and starts the sandbox agent in that pod.
    pub(super) async fn resume(
        &self,
        id: &SandboxId,
        lifetime_left: Duration,
        progress: &Progress,
    ) -> Result<()> {
        let seen = self.observer.read(id).await?;
        match (seen.health(), seen.stage()) {
            (Health::Running, _) => return Ok(()),
            (Health::Starting, stage) if !matches!(stage, Stage::Failed(_)) => {}
            // The last pod must be gone first, be it still ending or left by a resume that failed.
            _ => self.objects.suspend(id).await?,
        }
        self.objects.unsuspend(id, lifetime_left).await?;
        Ok(self.bring_up(id, progress).await?)
    }

    /// Waits for the pod and starts the agent in it.
    pub(super) async fn bring_up(
        &self,
        id: &SandboxId,
        progress: &Progress,
    ) -> Result<(), StartFailure> {
        let mut attempts = 1..DELIVERY_ATTEMPTS;
        loop {
            let pod = self.running_pod(id, progress).await?;
            progress.send_replace("starting the agent".into());
            match self.take_over(id, &pod).await {
                Err(StartFailure::Other(error))
                    if error.kind != ErrorKind::Permanent && attempts.next().is_some() =>
                {
                    sleep(DELIVERY_PAUSE).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn take_over(&self, id: &SandboxId, pod: &Pod) -> Result<(), StartFailure> {
        if agent::is_streamed(pod) {
            agent::stream_into(&self.pods, pod).await?;
        }
        Ok(self.objects.record_started_pod(id, pod).await?)
    }

    async fn running_pod(
        &self,
        id: &SandboxId,
        progress: &Progress,
    ) -> Result<Arc<Pod>, StartFailure> {
        let report = |said| drop(progress.send_replace(said));
        let news = |seen: &Seen| Some(seen.stage()).filter(|it| !matches!(it, Stage::Waiting(_)));
        let room = |seen: &Seen| (!matches!(seen.stage(), Stage::Crowded(_))).then_some(());
        loop {
            match self.observer.until(id, news, report).await {
                Stage::Running(pod) => return Ok(pod),
                Stage::NoShell(said) => return Err(StartFailure::NoShell(said)),
                Stage::Failed(said) => return Err(BackendError::permanent(said).into()),
                Stage::Waiting(said) | Stage::Crowded(said) => {
                    if timeout(CAPACITY_WAIT, self.observer.until(id, room, report)).await.is_err()
                    {
                        return Err(self.no_room(said).into());
                    }
                }
            }
        }
    }

    fn no_room(&self, said: String) -> BackendError {
        if self.autoscaled || !seen::fits_no_node(&said) {
            return BackendError::no_capacity(said);
        }
        BackendError::permanent(format_args!(
            "{said} If the cluster adds nodes on demand, set `autoscaled = true`."
        ))
    }
}
