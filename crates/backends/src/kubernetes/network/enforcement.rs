//! Tests whether the cluster's network plugin enforces NetworkPolicy.
//!
//! Two pods connect to the API server's Service. One is made like a sandbox with `network: false`.
//! The other, the control, is exempt from the policies and shows that the Service can be reached.
//!
//! Both run an image that the operator chose, because a caller's image could fake the result.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams};
use sandgate_model::{ByteSize, Image, Resources, SandboxId, Spec};
use tokio::{
    io::AsyncReadExt,
    time::{Instant, sleep, timeout},
};

use crate::{
    Backend, BackendError, Context, ErrorKind, Launch, Machine, Progress, Source,
    error::Result,
    kubernetes::{
        KubernetesBackend, KubernetesConfig, agent, client, exec,
        identity::{Identity, SANDBOX_LABEL},
    },
};

/// The check's pods carry this in place of the deployment's id. They are therefore absent from
/// `Backend::list`, and the reconciler does not remove them as orphans.
pub(super) const CHECK_DEPLOYMENT: &str = "network-check";
const DEFAULT_IMAGE: &str = "busybox:1";
const CHECK_TIMEOUT: Duration = Duration::from_secs(120);
/// A check's pod that is older than this was left by a gateway that exited during the check.
pub(super) const ABANDONED_AFTER: Duration = Duration::from_secs(300);
/// How long a plugin may take to apply the policies to a running pod.
const APPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// The isolated pod must fail this many times in a row while the control succeeds.
const BLOCKED_ATTEMPTS: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_millis(500);

pub(super) struct EnforcementCheck {
    /// A second backend with the same settings, so that the pods get the sandboxes' template.
    backend: KubernetesBackend,
    image: Image,
}

impl EnforcementCheck {
    pub(super) async fn new(config: &KubernetesConfig, context: &Context) -> Result<Self> {
        let named = config.network_check_image.as_ref().or(config.agent_image.as_ref());
        let reference = named.map_or(DEFAULT_IMAGE, String::as_str).into();
        Ok(Self {
            backend: KubernetesBackend::new(config.clone(), check_context(context)).await?,
            image: Image { reference, ..Image::default() },
        })
    }

    /// Returns whether the policies are enforced. Fails if the pods could not show either answer.
    pub(super) async fn run(&self) -> Result<bool> {
        let (isolated, control) = (new_id(), new_id());
        let progress = Progress::new("no pod was created".into());
        let check = async {
            let (first, second) = tokio::join!(
                self.start(&isolated, false, &progress),
                self.start(&control, true, &progress)
            );
            first.and(second)?;
            self.compare(&isolated, &control).await
        };
        let outcome = timeout(CHECK_TIMEOUT, check).await;
        tokio::join!(self.remove(isolated), self.remove(control));
        outcome.map_err(|_| {
            BackendError::retryable(format_args!("it timed out: {}", *progress.borrow()))
        })?
    }

    pub(super) async fn remove_abandoned_pods(&self) -> Result<()> {
        let cutoff = (Timestamp::now() - ABANDONED_AFTER).as_second();
        for Machine { sandbox, .. } in self.backend.list().await? {
            if created_at(&sandbox).is_some_and(|second| second < cutoff) {
                self.remove(sandbox).await;
            }
        }
        Ok(())
    }

    async fn start(&self, id: &SandboxId, network: bool, progress: &Progress) -> Result<()> {
        let spec = Spec {
            resources: Resources {
                millicpus: 500,
                memory: ByteSize(256 << 20),
                ..Resources::default()
            },
            network,
            own_kernel: false,
            idle_timeout: CHECK_TIMEOUT,
            max_lifetime: CHECK_TIMEOUT,
        };
        // The sandbox agent is never configured, so it exits after the start's timeout.
        let launch =
            Launch::new(id.clone(), Source::Image(self.image.clone()), spec, CHECK_TIMEOUT);
        loop {
            match self.backend.starter.start(&launch, &self.image, progress).await {
                Err(error) if error.kind == ErrorKind::NoCapacity => {
                    progress.send_replace(error.message);
                    sleep(RETRY_DELAY * 4).await;
                }
                outcome => return outcome.map(drop),
            }
        }
    }

    async fn compare(&self, isolated: &SandboxId, control: &SandboxId) -> Result<bool> {
        let deadline = Instant::now() + APPLY_TIMEOUT;
        let mut blocked = 0;
        while blocked < BLOCKED_ATTEMPTS {
            let is_last_attempt = Instant::now() > deadline;
            match tokio::try_join!(self.connects(isolated), self.connects(control))? {
                (false, true) => blocked += 1,
                (true, _) if is_last_attempt => return Ok(false),
                (false, false) if is_last_attempt => {
                    return Err(BackendError::retryable(
                        "a pod that is exempt from the policy cannot reach the API server's Service either",
                    ));
                }
                _ => blocked = 0,
            }
            sleep(RETRY_DELAY).await;
        }
        Ok(true)
    }

    async fn connects(&self, id: &SandboxId) -> Result<bool> {
        let pod = self.backend.observer.observe(id).await?.pod;
        let name = pod.and_then(|pod| pod.metadata.name.clone());
        let name = name.ok_or_else(|| BackendError::retryable("its pod was deleted"))?;
        let command = [agent::EXECUTABLE, "dial-kubernetes"];
        let stream = exec::open(&self.backend.pods, &name, &command);
        let mut output = String::new();
        let mut stream = stream.await.map_err(client::classify_error)?.take(64);
        stream.read_to_string(&mut output).await.map_err(BackendError::retryable)?;
        output.trim().parse().map_err(|_| {
            BackendError::retryable(format_args!("the sandbox agent answered {output:?}"))
        })
    }

    /// After a failure, `remove_abandoned_pods` removes the pod later.
    async fn remove(&self, sandbox: SandboxId) {
        if let Err(error) = self.backend.destroy(&Machine::with_id(sandbox)).await {
            tracing::warn!(%error, "cannot remove a pod of the network check");
        }
    }
}

/// Whether any check of this backend has a pod in the cluster.
pub(super) async fn has_pods(pods: &Api<Pod>, context: &Context) -> Result<bool> {
    let selector = Identity::new(&check_context(context)).selector(SANDBOX_LABEL);
    let found = pods.list_metadata(&ListParams::default().labels(&selector).limit(1)).await;
    Ok(!found.map_err(client::classify_error)?.items.is_empty())
}

fn check_context(context: &Context) -> Context {
    Context { deployment: CHECK_DEPLOYMENT.parse().expect("it is a valid id"), ..context.clone() }
}

/// The id holds its time of creation, so that any gateway can tell when the pod is abandoned.
fn new_id() -> SandboxId {
    let id = format!("check-{:08x}-{}", rand::random::<u32>(), Timestamp::now().as_second());
    id.parse().expect("it is a valid id")
}

fn created_at(id: &SandboxId) -> Option<i64> {
    id.as_str().rsplit('-').next()?.parse().ok()
}
