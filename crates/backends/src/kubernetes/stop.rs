//! Suspending, resuming and removing. Each returns only once the cluster has really done it.

use std::time::Duration;

use kube::{
    ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use sandgate_model::SandboxId;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    KubernetesBackend, Result, client, pod,
    sandbox::STARTED_POD,
    seen::{Seen, Stage},
};
use crate::{BackendError, Health, Progress};

/// Far more than a pod takes to end, unless its node is unreachable.
const PATIENCE: Duration = Duration::from_secs(60);

impl KubernetesBackend {
    pub(super) async fn suspend(&self, id: &SandboxId) -> Result<()> {
        let change = json!({
            "metadata": {"annotations": {STARTED_POD: null}},
            "spec": {"operatingMode": "Suspended"},
        });
        self.patch(id, change).await?;
        self.await_pod_end(id, |seen| seen.is_suspended() || seen.is_gone()).await
    }

    pub(super) async fn wake(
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
            _ => self.suspend(id).await?,
        }
        let pod = json!({"spec": {"activeDeadlineSeconds": pod::deadline_seconds(lifetime_left)}});
        self.patch(id, json!({"spec": {"operatingMode": "Running", "podTemplate": pod}})).await?;
        Ok(self.bring_up(id, progress).await?)
    }

    /// Deletes the object that was read, and never another that has taken its name.
    pub(super) async fn remove(&self, id: &SandboxId) -> Result<()> {
        let exactly = |uid| Preconditions { uid, resource_version: None };
        let deleted = match self.observer.read(id).await? {
            // In the foreground, a Sandbox stays until its pod and its claim are gone.
            Seen { sandbox: Some(sandbox), .. } => {
                let params = DeleteParams::foreground().preconditions(exactly(sandbox.uid()));
                self.sandboxes.delete(&sandbox.name_any(), &params).await.map(drop)
            }
            Seen { pod: Some(pod), .. } => {
                let params = DeleteParams::default().preconditions(exactly(pod.uid()));
                self.pods.delete(&pod.name_any(), &params).await.map(drop)
            }
            _ => return Ok(()),
        };
        client::tolerate("NotFound", deleted)?;
        self.await_pod_end(id, Seen::is_as_good_as_gone).await
    }

    pub(super) async fn patch(&self, id: &SandboxId, change: Value) -> Result<()> {
        let (name, params) = (self.identity.name(id), PatchParams::default());
        let patched = self.sandboxes.patch(&name, &params, &Patch::Merge(change)).await;
        patched.map(drop).map_err(client::refusal)
    }

    async fn await_pod_end(&self, id: &SandboxId, done: fn(&Seen) -> bool) -> Result<()> {
        let wait = self.observer.until(id, |seen| done(seen).then_some(()), drop);
        timeout(PATIENCE, wait).await.map_err(|_| {
            BackendError::undetermined("the cluster has not yet confirmed that the pod is gone")
        })
    }
}
