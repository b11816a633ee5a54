//! Creates exactly one sandbox for each launch, even if E2B's responses get lost.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use sandgate_model::{ByteSize, PullPolicy, Resources};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    api::{Api, SandboxInfo},
    labels::Labels,
    templates::{Template, Templates},
    tokens::SandboxTokens,
};
use crate::{BackendError, ErrorKind, Launch, Progress, error::Result};

/// A new sandbox's timeout, in seconds. If a lost response leads to a duplicate sandbox, no gateway
/// connects to the duplicate, so it ends after this time.
const INITIAL_TIMEOUT_S: u64 = 120;

pub(super) struct Creator {
    pub api: Arc<Api>,
    pub templates: Arc<Templates>,
    pub labels: Labels,
    /// E2B's timeout for a sandbox, in seconds.
    pub timeout: u64,
}

impl Creator {
    /// Creates the sandbox, and builds its template if necessary. Creation is tried first, so that
    /// an existing template costs no extra request.
    pub(super) async fn create(
        &self,
        launch: &Launch,
        template: &Template,
        progress: &Progress,
    ) -> Result<SandboxInfo> {
        let absent =
            || BackendError::permanent(format_args!("E2B has no template `{}`", template.name()));
        let Template::Built(spec) = template else {
            return self.create_from(launch, template, 0).await?.ok_or_else(absent);
        };
        let must_build =
            spec.image.pull == PullPolicy::Always || self.templates.is_building(&spec.name);
        if !must_build && let Some(info) = self.create_from(launch, template, 0).await? {
            self.templates.mark_ready(&spec.name);
            return Ok(info);
        }
        if spec.image.pull == PullPolicy::Never {
            return Err(BackendError::permanent(format_args!(
                "`{}` has no template yet, and `pull` is `never`",
                spec.image.reference
            )));
        }
        self.templates.build(spec, progress).await?;
        self.create_from(launch, template, 1).await?.ok_or_else(absent)
    }

    /// Returns `None` if the template does not exist. E2B may cache that answer under the
    /// idempotency key, so the attempt after a build passes a different `round`.
    async fn create_from(
        &self,
        launch: &Launch,
        template: &Template,
        round: u8,
    ) -> Result<Option<SandboxInfo>> {
        let timeout = self.timeout.min(INITIAL_TIMEOUT_S);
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
                // Idempotency keys are not enabled on every account, so look for the sandbox by its
                // label before retrying.
                Err(lost) if lost.kind == ErrorKind::Undetermined => {
                    match self.api.list(&labels).await?.first() {
                        Some(made) => self.api.connect(&made.id, timeout).await,
                        None => Err(lost),
                    }
                }
                answered => answered,
            }
        };
        // Retry here, because a retry by the caller would start at round 0 and might use a
        // different idempotency key.
        let backoff =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(6);
        attempt.retry(backoff).when(|error| error.kind == ErrorKind::Undetermined).await
    }

    /// Reads a sandbox's real size. A template that no gateway built has a fixed size, whatever the
    /// caller asked for.
    pub(super) async fn size_of(&self, tokens: &SandboxTokens) -> Result<Option<Resources>> {
        let size = |info: SandboxInfo| {
            let (millicpus, memory) =
                ((info.cpu_count? * 1000.0) as u32, ByteSize::mib(info.memory_mb?.into()));
            Some(Resources { millicpus, memory, ..Resources::default() })
        };
        Ok(self.api.get(&tokens.id).await?.and_then(size))
    }
}
