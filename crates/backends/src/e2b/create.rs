//! Making one sandbox, and only one, through an API whose answers can be lost.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use sandgate_model::{ByteSize, PullPolicy, Resources};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    access::Access,
    api::{Api, Remote},
    labels::Labels,
    templates::{Template, Templates},
};
use crate::{BackendError, ErrorKind, Launch, Progress, error::Result};

/// A sandbox's first timeout, in seconds. A second sandbox from a lost answer never gets a link, and so ends then.
const UNTIL_LINKED: u64 = 120;

pub(super) struct Creator {
    pub api: Arc<Api>,
    pub templates: Arc<Templates>,
    pub labels: Labels,
    /// E2B's timeout for a sandbox, in seconds.
    pub timeout: u64,
}

impl Creator {
    /// Tries the template first, so that one that is there costs no extra request.
    pub(super) async fn make(
        &self,
        launch: &Launch,
        template: &Template,
        progress: &Progress,
    ) -> Result<Remote> {
        let absent =
            || BackendError::permanent(format_args!("E2B has no template `{}`", template.name()));
        let Template::Built(recipe) = template else {
            return self.make_from(launch, template, 0).await?.ok_or_else(absent);
        };
        let must_build =
            recipe.image.pull == PullPolicy::Always || self.templates.is_building(&recipe.name);
        if !must_build && let Some(remote) = self.make_from(launch, template, 0).await? {
            self.templates.note_ready(&recipe.name);
            return Ok(remote);
        }
        if recipe.image.pull == PullPolicy::Never {
            return Err(BackendError::permanent(format_args!(
                "`{}` has no template yet, and `pull` is `never`",
                recipe.image.reference
            )));
        }
        self.templates.build(recipe, progress).await?;
        self.make_from(launch, template, 1).await?.ok_or_else(absent)
    }

    /// E2B may remember a refusal under its idempotency key, so the try after a build has a `round` of its own.
    async fn make_from(
        &self,
        launch: &Launch,
        template: &Template,
        round: u8,
    ) -> Result<Option<Remote>> {
        let timeout = self.timeout.min(UNTIL_LINKED);
        let labels = self.labels.of_sandbox(&launch.sandbox);
        let body = json!({
            "templateID": template.name(),
            "timeout": timeout,
            "allow_internet_access": launch.spec.network,
            "network": {"allowPublicTraffic": false},
            "metadata": BTreeMap::from(labels),
        });
        let key = hex::encode(Sha256::digest(format!(
            "{} {} {round}",
            self.labels.backend, launch.sandbox
        )));
        let attempt = || async {
            match self.api.create(&body, &key).await {
                // Not every account has idempotency keys switched on, so the label is looked for first.
                Err(lost) if lost.kind == ErrorKind::Undetermined => {
                    match self.api.list(&labels).await?.first() {
                        Some(made) => self.api.connect(&made.id, timeout).await,
                        None => Err(lost),
                    }
                }
                answered => answered,
            }
        };
        // Here, since a caller that tried again would begin with another round's key.
        let backoff =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(6);
        attempt.retry(backoff).when(|error| error.kind == ErrorKind::Undetermined).await
    }

    /// A template that a gateway did not build has a size of its own, whatever was asked for.
    pub(super) async fn size_of(&self, access: &Access) -> Result<Option<Resources>> {
        let size = |remote: Remote| {
            let (millicpus, memory) =
                ((remote.cpu_count? * 1000.0) as u32, ByteSize::mib(remote.memory_mb?.into()));
            Some(Resources { millicpus, memory, ..Resources::default() })
        };
        Ok(self.api.get(&access.id).await?.and_then(size))
    }
}
