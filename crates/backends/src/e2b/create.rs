//! Making one sandbox, and only one, through an API whose answers can be lost.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use sandgate_model::{ByteSize, PullPolicy, Resources};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    BACKEND_LABEL, E2bBackend, MACHINE_LABEL, Result, access::Access, api::Remote,
    templates::Template,
};
use crate::{BackendError, ErrorKind, Launch, Progress, Source};

/// A sandbox's first timeout, in seconds. A second sandbox from a lost answer never gets a link, and so ends then.
const UNTIL_LINKED: u64 = 120;

impl E2bBackend {
    /// The next size up that E2B has: 1 vCPU or an even number, and an even number of MiB from 128.
    pub(super) fn size_for(&self, asked: &Resources) -> Result<Resources> {
        let cpus = match asked.burst_millicpus.unwrap_or(asked.millicpus).div_ceil(1000) {
            ..=1 => 1,
            more => more.next_multiple_of(2),
        };
        let memory = ByteSize::mib(asked.memory.0.div_ceil(1 << 20).max(128).next_multiple_of(2));
        let (max_cpus, max_memory) = (self.config.max_cpus, self.config.max_memory);
        if asked.gpus > 0 {
            Err(BackendError::permanent("E2B has no GPUs"))
        } else if cpus > max_cpus || memory > max_memory {
            Err(BackendError::permanent(format_args!(
                "the E2B plan allows {max_cpus} vCPUs and {max_memory} at most"
            )))
        } else {
            Ok(Resources { millicpus: cpus * 1000, memory, ..Resources::default() })
        }
    }

    pub(super) fn template_for(&self, launch: &Launch) -> Result<Template> {
        match &launch.source {
            Source::Snapshot(name) => Ok(Template::Existing(name.clone())),
            Source::Image(image) => Template::of(
                image,
                launch.owner.as_deref(),
                &self.size_for(&launch.spec.resources)?,
            ),
        }
    }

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
        let timeout = self.config.timeout().min(UNTIL_LINKED);
        let body = json!({
            "templateID": template.name(),
            "timeout": timeout,
            "allow_internet_access": launch.spec.network,
            "network": {"allowPublicTraffic": false},
            "metadata": {BACKEND_LABEL: self.label, MACHINE_LABEL: launch.sandbox},
        });
        let key = hex::encode(Sha256::digest(format!("{} {} {round}", self.label, launch.sandbox)));
        let attempt = || async {
            match self.api.create(&body, &key).await {
                // Not every account has idempotency keys switched on, so the label is looked for first.
                Err(lost) if lost.kind == ErrorKind::Undetermined => {
                    match self.labelled(&launch.sandbox).await?.first() {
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
