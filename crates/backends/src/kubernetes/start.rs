//! Starts a new sandbox: stores its registry login, creates its pod and chooses how the agent gets in.

use std::sync::Arc;

use sandgate_model::Image;

use super::{
    agent::Delivery,
    bootstrap::Bootstrapper,
    config::{KubernetesConfig, Resource},
    error::StartFailure,
    identity::Identity,
    objects::Objects,
    pod::PodBuilder,
    registry::RegistryLogins,
};
use crate::{BackendError, Created, Launch, Progress, error::Result};

pub(super) struct Starter {
    pub config: Arc<KubernetesConfig>,
    pub identity: Identity,
    pub logins: RegistryLogins,
    pub objects: Arc<Objects>,
    pub bootstrapper: Arc<Bootstrapper>,
}

impl Starter {
    pub(super) async fn start(
        &self,
        launch: &Launch,
        image: &Image,
        progress: &Progress,
    ) -> Result<Created> {
        let id = &launch.sandbox;
        let metadata = self.identity.metadata(id);
        let image = self.logins.register(image, launch.owner.as_deref(), metadata).await?;
        let created = self.run(launch, &image, progress).await?;
        if self.logins.became_private(&image, launch.owner.as_deref()).await? {
            self.objects.remove(id).await?;
            return Err(BackendError::retryable("the image must be checked with its registry"));
        }
        Ok(created)
    }

    async fn run(&self, launch: &Launch, image: &Image, progress: &Progress) -> Result<Created> {
        let id = &launch.sandbox;
        let builder = PodBuilder::new(&self.config, launch, image)?;
        let attempt = async |delivery| {
            self.objects
                .create(builder.pod(&self.identity, delivery), &self.config.workspace)
                .await?;
            self.bootstrapper.bootstrap(id, progress).await
        };

        let agent_image = self.config.agent_image.as_deref();
        if !builder.is_for_another_architecture() {
            match attempt(Delivery::Streamed).await {
                Err(StartFailure::NoShell(_)) if agent_image.is_some() => {
                    self.objects.remove(id).await?
                }
                outcome => return Ok(outcome.map(|()| Created::default())?),
            }
        }
        let hides_workspace = self.config.resource == Resource::Sandbox && !launch.for_build;
        if builder.uses_stored_files() && builder.is_for_another_architecture() {
            return Err(BackendError::permanent(
                "snapshots and builds need nodes of the gateway's architecture",
            ));
        } else if builder.uses_stored_files() && hides_workspace {
            return Err(BackendError::permanent(
                "the snapshot has no `/bin/sh`, so its workspace cannot be copied to the volume",
            ));
        }
        let agent_image = agent_image.ok_or_else(|| {
            BackendError::permanent("nodes of another architecture need the `agent_image` setting")
        })?;
        attempt(Delivery::FromImage(agent_image)).await?;
        let hidden = hides_workspace.then(|| {
            format!("{} starts empty, whatever the image has there", self.config.workspace.path)
        });
        Ok(Created { limitations: hidden.into_iter().collect(), ..Created::default() })
    }
}
