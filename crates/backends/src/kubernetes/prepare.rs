//! Pulls an image on every node that could run it, through a short-lived DaemonSet.

use std::{mem, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Pod};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, PostParams},
};
use sandgate_model::{Image, SandboxId};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{
    client,
    config::KubernetesConfig,
    identity::Identity,
    manifest::manifest,
    names::CONTAINER,
    observation::{containers, describe_status, is_permanent_failure},
    registry::{self, RegistryLogins},
};
use crate::{BackendError, Progress, error::Result};

const PULL_LABEL: &str = "sandgate/pull";
const PULL_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long to wait for a node to get its pod, once all the other nodes have the image.
const POD_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the kubelet may retry a pull that has failed for a reason that could pass.
const RETRY_TIMEOUT: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Prepuller {
    pub config: Arc<KubernetesConfig>,
    pub identity: Identity,
    pub logins: RegistryLogins,
    pub pods: Api<Pod>,
}

impl Prepuller {
    pub(super) async fn pull_on_all_nodes(&self, image: &Image, progress: &Progress) -> Result<()> {
        let sets = Api::<DaemonSet>::default_namespaced(self.pods.clone().into());
        self.delete_abandoned_pulls(&sets).await?;

        let name = format!("sg-pull-{}", SandboxId::random());
        let labels = Some(self.identity.labels(PULL_LABEL, &name));
        let metadata = ObjectMeta { name: Some(name.clone()), labels, ..Default::default() };
        let image = self.logins.register(image, None, metadata.clone()).await?;
        let set = self.daemon_set(&image, metadata);
        let (pods, logins, progress) = (self.pods.clone(), self.logins.clone(), progress.clone());
        // The pull runs in its own task, so that it cleans up even if the caller stops waiting.
        let pull = tokio::spawn(async move {
            let outcome = timeout(PULL_TIMEOUT, run(&sets, &pods, &set, &progress)).await;
            delete_pull(&sets, &logins, &name).await?;
            outcome.map_err(|_| BackendError::retryable(&*progress.borrow()))?
        });
        pull.await.map_err(BackendError::undetermined)?
    }

    /// Builds a DaemonSet for the nodes that this image's sandboxes could run on. The container's
    /// command does not exist, so nothing in the image is executed.
    fn daemon_set(&self, image: &Image, metadata: ObjectMeta) -> DaemonSet {
        let template = self.config.pod_template(&image.reference, None).spec.unwrap_or_default();
        // With the sandbox's security context, the pod passes the same admission rules.
        let sandbox = template.containers.iter().find(|container| container.name == CONTAINER);
        let small = json!({"cpu": "10m", "memory": "32Mi"});
        let mut spec = manifest(json!({
            "affinity": template.affinity,
            "nodeSelector": template.node_selector,
            "tolerations": template.tolerations,
            "runtimeClassName": template.runtime_class_name,
            "serviceAccountName": template.service_account_name,
            "imagePullSecrets": template.image_pull_secrets,
            "securityContext": template.security_context,
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
            "containers": [{
                "name": "pull",
                "image": image.reference,
                "imagePullPolicy": registry::policy_name(image.pull),
                "command": ["/dev/null/pull-only"],
                "resources": {"requests": small, "limits": small},
                "securityContext": sandbox.and_then(|it| it.security_context.as_ref()),
            }],
        }));
        if let Some(name) = metadata.name.clone().filter(|_| image.credentials.is_some()) {
            registry::use_secret(&mut spec, name);
        }
        manifest(json!({"metadata": metadata, "spec": {
            "selector": {"matchLabels": metadata.labels},
            "template": {"metadata": {"labels": metadata.labels}, "spec": spec},
        }}))
    }

    /// Deletes the DaemonSets of gateways that were killed during a pull. A DaemonSet has no
    /// deadline, so the cluster would never remove them.
    async fn delete_abandoned_pulls(&self, sets: &Api<DaemonSet>) -> Result<()> {
        let params = ListParams::default().labels(&self.identity.selector(PULL_LABEL));
        let cutoff = (Timestamp::now() - PULL_TIMEOUT).as_second();
        for set in sets.list_metadata(&params).await.map_err(client::classify_error)? {
            if set.creation_timestamp().is_some_and(|time| time.0.as_second() < cutoff) {
                delete_pull(sets, &self.logins, &set.name_any()).await?;
            }
        }
        Ok(())
    }
}

async fn run(
    sets: &Api<DaemonSet>,
    pods: &Api<Pod>,
    set: &DaemonSet,
    progress: &Progress,
) -> Result<()> {
    let name = set.name_any();
    let pod_params = ListParams::default().labels(&format!("{PULL_LABEL}={name}"));
    sets.create(&PostParams::default(), set).await.map_err(client::classify_error)?;
    let (mut last_active, mut last_without_error) = (Instant::now(), Instant::now());
    loop {
        sleep(POLL_INTERVAL).await;
        let status = sets.get(&name).await.map_err(client::classify_error)?.status;
        let Some(status) = status.filter(|it| it.observed_generation.is_some()) else { continue };
        let nodes = status.desired_number_scheduled as usize;
        if nodes == 0 {
            return Err(BackendError::permanent("no node matches the pod template"));
        }
        let listed = pods.list(&pod_params).await.map_err(client::classify_error)?;
        let (mut pulled, mut pull_error) = (0, None);
        for container in listed.iter().flat_map(containers) {
            let waiting = container.state.as_ref().and_then(|state| state.waiting.as_ref());
            match waiting.map(|wait| describe_status(wait.reason.as_ref(), wait.message.as_ref())) {
                _ if !container.image_id.is_empty() => pulled += 1,
                Some(description) if is_permanent_failure(&description) => {
                    return Err(BackendError::permanent(description));
                }
                Some(description) if description.contains("ImagePull") => {
                    pull_error = Some(description);
                }
                _ => {}
            }
        }
        let cause = pull_error.as_ref().map(|error| format!("; {error}")).unwrap_or_default();
        let message = format!("pulled on {pulled} of {nodes} nodes{cause}");
        progress.send_if_modified(|last| mem::replace(last, message.clone()) != message);
        if pulled >= nodes {
            return Ok(());
        }
        if pull_error.is_none() {
            last_without_error = Instant::now();
        } else if last_without_error.elapsed() > RETRY_TIMEOUT {
            return Err(BackendError::retryable(message));
        }
        let is_scheduled = |pod: &&Pod| pod.spec.as_ref().is_some_and(|it| it.node_name.is_some());
        if listed.iter().filter(is_scheduled).count() > pulled {
            last_active = Instant::now();
        } else if last_active.elapsed() > POD_TIMEOUT {
            let cause = explain_missing_pods(pods, set).await;
            return Err(BackendError::permanent(format_args!(
                "{message}, and the rest got no pod: {cause}"
            )));
        }
    }
}

/// A DaemonSet reports a refused pod only in events, which the gateway may not read. Creating the
/// same pod as a dry run gets the same refusal, if the gateway may create pods.
async fn explain_missing_pods(pods: &Api<Pod>, set: &DaemonSet) -> String {
    let spec = set.spec.as_ref().and_then(|it| it.template.spec.clone());
    let pod = Pod { metadata: set.metadata.clone(), spec, status: None };
    match pods.create(&PostParams { dry_run: true, ..Default::default() }, &pod).await {
        Err(kube::Error::Api(status)) if !status.message.contains("cannot create resource") => {
            status.message
        }
        _ => "a quota, an admission rule or a full node may be the cause; \
              see `kubectl get events` in the sandboxes' namespace"
            .into(),
    }
}

async fn delete_pull(sets: &Api<DaemonSet>, logins: &RegistryLogins, name: &str) -> Result<()> {
    logins.delete_secret(name).await?;
    client::ignore_reason("NotFound", sets.delete(name, &DeleteParams::background()).await)
}
