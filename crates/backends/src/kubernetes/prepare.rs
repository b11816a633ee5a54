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
use tokio::time::{sleep, timeout};

use super::{
    client,
    config::KubernetesConfig,
    identity::Identity,
    manifest::manifest,
    registry::{self, Logins},
    seen::{containers, is_hopeless, said},
};
use crate::{BackendError, Progress, error::Result};

const PULL_LABEL: &str = "sandgate/pull";
const LONGEST_PULL: Duration = Duration::from_secs(3600);
const POLL: Duration = Duration::from_millis(500);

pub(super) struct Prepuller {
    pub config: Arc<KubernetesConfig>,
    pub identity: Identity,
    pub logins: Logins,
    pub pods: Api<Pod>,
}

impl Prepuller {
    pub(super) async fn pull_everywhere(&self, image: &Image, progress: &Progress) -> Result<()> {
        let sets = Api::<DaemonSet>::default_namespaced(self.pods.clone().into());
        self.clear_abandoned_pulls(&sets).await?;

        let name = format!("sg-pull-{}", SandboxId::random());
        let labels = Some(self.identity.labels(PULL_LABEL, &name));
        let metadata = ObjectMeta { name: Some(name.clone()), labels, ..Default::default() };
        let image = self.logins.admit(image, None, metadata.clone()).await?;
        let set = self.puller(&image, metadata);
        let (pods, logins, progress) = (self.pods.clone(), self.logins.clone(), progress.clone());
        // A task of its own cleans up even if the caller does not wait.
        let pull = tokio::spawn(async move {
            let outcome = timeout(LONGEST_PULL, run(&sets, &pods, &set, &progress)).await;
            clear(&sets, &logins, &name).await?;
            outcome.map_err(|_| BackendError::retryable(&*progress.borrow()))?
        });
        pull.await.map_err(BackendError::undetermined)?
    }

    /// Goes where this image's sandboxes would. Its command does not exist, so nothing in the image runs.
    fn puller(&self, image: &Image, metadata: ObjectMeta) -> DaemonSet {
        let like = self.config.pod_template(&image.reference, None).spec.unwrap_or_default();
        let small = json!({"cpu": "10m", "memory": "32Mi"});
        let mut spec = manifest(json!({
            "affinity": like.affinity,
            "nodeSelector": like.node_selector,
            "tolerations": like.tolerations,
            "runtimeClassName": like.runtime_class_name,
            "serviceAccountName": like.service_account_name,
            "imagePullSecrets": like.image_pull_secrets,
            "securityContext": like.security_context,
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
            "containers": [{
                "name": "pull",
                "image": image.reference,
                "imagePullPolicy": registry::policy_name(image.pull),
                "command": ["/dev/null/pull-only"],
                "resources": {"requests": small, "limits": small},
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

    /// A DaemonSet has no deadline, so one whose gateway was killed is left to the next pull.
    async fn clear_abandoned_pulls(&self, sets: &Api<DaemonSet>) -> Result<()> {
        let ours = ListParams::default().labels(&self.identity.selector(PULL_LABEL));
        let cutoff = (Timestamp::now() - LONGEST_PULL).as_second();
        for set in sets.list_metadata(&ours).await.map_err(client::refusal)? {
            if set.creation_timestamp().is_some_and(|time| time.0.as_second() < cutoff) {
                clear(sets, &self.logins, &set.name_any()).await?;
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
    let its_pods = ListParams::default().labels(&format!("{PULL_LABEL}={name}"));
    sets.create(&PostParams::default(), set).await.map_err(client::refusal)?;
    loop {
        sleep(POLL).await;
        let status = sets.get(&name).await.map_err(client::refusal)?.status;
        let Some(status) = status.filter(|it| it.observed_generation.is_some()) else { continue };
        let nodes = status.desired_number_scheduled as usize;
        if nodes == 0 {
            return Err(BackendError::permanent("no node matches the pod template"));
        }
        let pods = pods.list(&its_pods).await.map_err(client::refusal)?;
        let mut pulled = 0;
        for container in pods.iter().flat_map(containers) {
            let waiting = container.state.as_ref().and_then(|state| state.waiting.as_ref());
            match waiting.map(|wait| said(wait.reason.as_ref(), wait.message.as_ref())) {
                _ if !container.image_id.is_empty() => pulled += 1,
                Some(said) if is_hopeless(&said) => return Err(BackendError::permanent(said)),
                _ => {}
            }
        }
        let news = format!("pulled on {pulled} of {nodes} nodes");
        progress.send_if_modified(|last| mem::replace(last, news.clone()) != news);
        if pulled >= nodes {
            return Ok(());
        }
    }
}

async fn clear(sets: &Api<DaemonSet>, logins: &Logins, name: &str) -> Result<()> {
    logins.forget(name).await?;
    client::tolerate("NotFound", sets.delete(name, &DeleteParams::background()).await)
}
