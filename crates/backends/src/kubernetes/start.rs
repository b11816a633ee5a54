//! From a launch to a pod whose agent answers.

use std::{fmt::Debug, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Resource, ResourceExt, api::PostParams};
use sandgate_model::{Image, SandboxId};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{
    KubernetesBackend, Result,
    agent::{self, Delivery},
    client, config,
    pod::{Blueprint, FINGERPRINT},
    sandbox::{STARTED_POD, Sandbox},
    seen::{self, Seen, Stage},
};
use crate::{BackendError, Created, ErrorKind, Launch, Progress};

/// A pod that can be watched, but takes no agent this many times, never will.
const DELIVERY_ATTEMPTS: u32 = 5;
const DELIVERY_PAUSE: Duration = Duration::from_millis(300);
/// After this long without room, the caller decides whether to go on waiting or to go elsewhere.
const CAPACITY_WAIT: Duration = Duration::from_secs(5);

pub(super) enum StartFailure {
    /// The image lacks the shell or the tools that streaming the agent in takes.
    NoShell(String),
    Other(BackendError),
}

impl From<BackendError> for StartFailure {
    fn from(error: BackendError) -> Self {
        Self::Other(error)
    }
}

impl From<StartFailure> for BackendError {
    fn from(failure: StartFailure) -> Self {
        match failure {
            StartFailure::Other(error) => error,
            StartFailure::NoShell(said) => Self::permanent(format_args!(
                "the image has no shell at /bin/sh, or lacks the basic tools, so this backend needs \
                 `agent_image` to run it: {said}"
            )),
        }
    }
}

impl KubernetesBackend {
    pub(super) async fn start(
        &self,
        launch: &Launch,
        image: &Image,
        progress: &Progress,
    ) -> Result<Created> {
        let id = &launch.sandbox;
        let metadata = self.identity.metadata(id);
        let image = self.logins.admit(image, launch.owner.as_deref(), metadata).await?;
        let created = self.run(launch, &image, progress).await?;
        if self.logins.became_private(&image, launch.owner.as_deref()).await? {
            self.remove(id).await?;
            return Err(BackendError::retryable("the image must be checked with its registry"));
        }
        Ok(created)
    }

    async fn run(&self, launch: &Launch, image: &Image, progress: &Progress) -> Result<Created> {
        let id = &launch.sandbox;
        let blueprint = Blueprint::new(&self.config, launch, image)?;
        let attempt = async |delivery| {
            self.submit(blueprint.pod(&self.identity, delivery)).await?;
            self.bring_up(id, progress).await
        };

        let agent_image = self.config.agent_image.as_deref();
        if !blueprint.is_for_another_architecture() {
            match attempt(Delivery::Streamed).await {
                Err(StartFailure::NoShell(_)) if agent_image.is_some() => self.remove(id).await?,
                outcome => return Ok(outcome.map(|()| Created::default())?),
            }
        }
        let agent_image = agent_image.ok_or_else(|| {
            BackendError::permanent("nodes of another architecture need the `agent_image` setting")
        })?;
        attempt(Delivery::FromImage(agent_image)).await?;
        let hidden = (self.config.resource == config::Resource::Sandbox).then(|| {
            format!("{} starts empty, whatever the image has there", self.config.workspace.path)
        });
        Ok(Created { limitations: hidden.into_iter().collect(), ..Created::default() })
    }

    async fn submit(&self, pod: Pod) -> Result<()> {
        match self.config.resource {
            config::Resource::Pod => self.create_or_adopt(&self.pods, &pod).await,
            config::Resource::Sandbox => {
                let sandbox = Sandbox::around(pod, &self.config.workspace);
                self.create_or_adopt(&self.sandboxes, &sandbox).await
            }
        }
    }

    /// An object that is already there is taken over only if an earlier try at this same launch made it.
    async fn create_or_adopt<K>(&self, api: &Api<K>, wanted: &K) -> Result<()>
    where
        K: Resource + Clone + Debug + Serialize + DeserializeOwned,
    {
        match api.create(&PostParams::default(), wanted).await {
            Err(error) if client::has_reason(&error, "AlreadyExists") => {}
            outcome => return outcome.map(drop).map_err(client::refusal),
        }
        let name = wanted.name_any();
        let existing = client::found(api.get(&name).await)?;
        let Some(existing) = existing.filter(|it| it.meta().deletion_timestamp.is_none()) else {
            return Err(BackendError::retryable(format_args!("`{name}` is still being deleted")));
        };
        let same = existing.annotations().get(FINGERPRINT) == wanted.annotations().get(FINGERPRINT);
        if same && self.identity.owns(&existing) {
            return Ok(());
        }
        Err(BackendError::permanent(format_args!("the cluster has a different `{name}` already")))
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
                Ok(()) => return Ok(()),
                Err(error) if error.message.contains("exit code 127") => {
                    return Err(StartFailure::NoShell(error.message));
                }
                Err(error) if error.kind == ErrorKind::Permanent || attempts.next().is_none() => {
                    return Err(error.into());
                }
                Err(_) => sleep(DELIVERY_PAUSE).await,
            }
        }
    }

    async fn take_over(&self, id: &SandboxId, pod: &Pod) -> Result<()> {
        if agent::is_streamed(pod) {
            agent::stream_into(&self.pods, pod).await?;
        }
        if self.config.resource == config::Resource::Sandbox {
            self.patch(id, json!({"metadata": {"annotations": {STARTED_POD: pod.uid()}}})).await?;
        }
        Ok(())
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
        if self.config.autoscaled || !seen::fits_no_node(&said) {
            return BackendError::no_capacity(said);
        }
        BackendError::permanent(format_args!(
            "{said} If the cluster adds nodes on demand, set `autoscaled = true`."
        ))
    }
}
