//! Waits for a sandbox's pod to run, and starts the sandbox agent in it.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use sandgate_model::{SandboxId, architecture};
use tokio::time::{sleep, timeout};

use super::{
    agent,
    error::StartFailure,
    objects::Objects,
    observation::{PodObservation, StartStage, fits_no_node},
    observer::Observer,
};
use crate::{BackendError, ErrorKind, Health, Progress, error::Result};

/// The start fails after this many attempts to start the sandbox agent in a running pod.
const DELIVERY_ATTEMPTS: u32 = 5;
const DELIVERY_RETRY_DELAY: Duration = Duration::from_millis(300);
/// After waiting this long for capacity, the start returns an error. The caller then decides
/// whether to keep waiting or to try another backend.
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
        let observation = self.observer.read(id).await?;
        match (observation.health(), observation.stage()) {
            (Health::Running, _) => return Ok(()),
            (Health::Starting, stage) if !matches!(stage, StartStage::Failed(_)) => {}
            // The previous pod must be gone first. It may still be terminating, or be left from a
            // failed resume.
            _ => self.objects.suspend(id).await?,
        }
        self.objects.unsuspend(id, lifetime_left).await?;
        Ok(self.bootstrap(id, progress).await?)
    }

    /// Waits for the pod to run, and starts the sandbox agent in it.
    pub(super) async fn bootstrap(
        &self,
        id: &SandboxId,
        progress: &Progress,
    ) -> Result<(), StartFailure> {
        let mut attempts = 1..DELIVERY_ATTEMPTS;
        loop {
            let pod = self.running_pod(id, progress).await?;
            progress.send_replace("starting the agent".into());
            match self.start_agent(id, &pod).await {
                Err(StartFailure::Other(error))
                    if error.kind != ErrorKind::Permanent && attempts.next().is_some() =>
                {
                    sleep(DELIVERY_RETRY_DELAY).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn start_agent(&self, id: &SandboxId, pod: &Pod) -> Result<(), StartFailure> {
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
        let report = |description| drop(progress.send_replace(description));
        let is_not_waiting = |observation: &PodObservation| {
            Some(observation.stage()).filter(|it| !matches!(it, StartStage::Waiting(_)))
        };
        let has_capacity = |observation: &PodObservation| {
            (!matches!(observation.stage(), StartStage::NoCapacity(_))).then_some(())
        };
        loop {
            match self.observer.wait_until(id, is_not_waiting, report).await {
                StartStage::Running(pod) => return Ok(pod),
                StartStage::NoShell(description) => return Err(StartFailure::NoShell(description)),
                StartStage::Failed(description) => {
                    return Err(BackendError::permanent(description).into());
                }
                StartStage::Waiting(description) | StartStage::NoCapacity(description) => {
                    let capacity = self.observer.wait_until(id, has_capacity, report);
                    if timeout(CAPACITY_WAIT, capacity).await.is_err() {
                        return Err(self.capacity_error(description).into());
                    }
                }
            }
        }
    }

    fn capacity_error(&self, description: String) -> BackendError {
        if self.autoscaled || !fits_no_node(&description) {
            return BackendError::no_capacity(description);
        }
        let selector_hint = description.contains("node affinity/selector").then(|| {
            format!(
                " Unless the template selects an architecture, pods need {} nodes.",
                architecture()
            )
        });
        BackendError::permanent(format_args!(
            "{description}{} If the cluster adds nodes on demand, set `autoscaled = true`.",
            selector_hint.unwrap_or_default()
        ))
    }
}
