//! Creates, suspends and deletes the object that stands for a sandbox: a pod, or a `Sandbox`.
//!
//! Suspending and deleting return only after the cluster has finished the change.

use std::{fmt::Debug, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
};
use sandgate_model::SandboxId;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    client,
    config::{Resource, Workspace},
    identity::Identity,
    observer::Observer,
    pod::{self, FINGERPRINT},
    sandbox::{STARTED_POD, Sandbox},
    seen::Seen,
};
use crate::{BackendError, error::Result};

/// Much longer than a pod takes to end, unless its node is unreachable.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Objects {
    pods: Api<Pod>,
    sandboxes: Api<Sandbox>,
    resource: Resource,
    identity: Identity,
    observer: Arc<Observer>,
}

impl Objects {
    pub(super) fn new(
        client: &Client,
        resource: Resource,
        identity: Identity,
        observer: Arc<Observer>,
    ) -> Self {
        Self {
            pods: Api::default_namespaced(client.clone()),
            sandboxes: Api::default_namespaced(client.clone()),
            resource,
            identity,
            observer,
        }
    }

    /// Checks that the cluster has the configured kind of object, and that the gateway may list it.
    pub(super) async fn check_access(&self) -> Result<()> {
        let one = ListParams::default().limit(1);
        self.pods.list(&one).await.map_err(client::refusal)?;
        if self.resource == Resource::Pod {
            return Ok(());
        }
        match self.sandboxes.list(&one).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Err(BackendError::permanent(
                "`resource = \"sandbox\"` needs agent-sandbox, but the cluster has no \
                 agents.x-k8s.io/v1beta1",
            )),
            outcome => outcome.map(drop).map_err(client::refusal),
        }
    }

    /// Creates `pod`, or a `Sandbox` that runs `pod` with a `workspace` volume.
    pub(super) async fn create(&self, pod: Pod, workspace: &Workspace) -> Result<()> {
        match self.resource {
            Resource::Pod => self.create_or_adopt(&self.pods, &pod).await,
            Resource::Sandbox => {
                let sandbox = Sandbox::around(pod, workspace);
                self.create_or_adopt(&self.sandboxes, &sandbox).await
            }
        }
    }

    /// An object that is already there is taken over only if an earlier try at this same launch made it.
    async fn create_or_adopt<K>(&self, api: &Api<K>, wanted: &K) -> Result<()>
    where
        K: kube::Resource + Clone + Debug + Serialize + DeserializeOwned,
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

    /// Records on a `Sandbox` that the sandbox agent was started in `pod`. A plain pod needs no record.
    pub(super) async fn record_started_pod(&self, id: &SandboxId, pod: &Pod) -> Result<()> {
        if self.resource == Resource::Pod {
            return Ok(());
        }
        self.patch(id, json!({"metadata": {"annotations": {STARTED_POD: pod.uid()}}})).await
    }

    /// Asks the controller to run a suspended `Sandbox` again. Does not wait for the new pod.
    pub(super) async fn unsuspend(&self, id: &SandboxId, lifetime_left: Duration) -> Result<()> {
        let pod = json!({"spec": {"activeDeadlineSeconds": pod::deadline_seconds(lifetime_left)}});
        self.patch(id, json!({"spec": {"operatingMode": "Running", "podTemplate": pod}})).await
    }

    pub(super) async fn suspend(&self, id: &SandboxId) -> Result<()> {
        let change = json!({
            "metadata": {"annotations": {STARTED_POD: null}},
            "spec": {"operatingMode": "Suspended"},
        });
        self.patch(id, change).await?;
        self.await_pod_end(id, |seen| seen.is_suspended() || seen.is_gone()).await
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

    async fn patch(&self, id: &SandboxId, change: Value) -> Result<()> {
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
