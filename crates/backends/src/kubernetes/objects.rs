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
    observation::PodObservation,
    observer::Observer,
    pod::{self, FINGERPRINT},
    sandbox::{STARTED_POD, Sandbox},
};
use crate::{BackendError, error::Result};

/// Much longer than a pod takes to end, unless its node is unreachable.
const POD_END_TIMEOUT: Duration = Duration::from_secs(60);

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
        self.pods.list(&one).await.map_err(client::classify_error)?;
        if self.resource == Resource::Pod {
            return Ok(());
        }
        match self.sandboxes.list(&one).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Err(BackendError::permanent(
                "`resource = \"sandbox\"` needs agent-sandbox, but the cluster has no \
                 agents.x-k8s.io/v1beta1",
            )),
            outcome => outcome.map(drop).map_err(client::classify_error),
        }
    }

    /// Creates `pod`, or a `Sandbox` that runs `pod` with a `workspace` volume.
    pub(super) async fn create(&self, pod: Pod, workspace: &Workspace) -> Result<()> {
        match self.resource {
            Resource::Pod => self.create_or_adopt(&self.pods, &pod).await,
            Resource::Sandbox => {
                let sandbox = Sandbox::for_pod(pod, workspace);
                self.create_or_adopt(&self.sandboxes, &sandbox).await
            }
        }
    }

    /// Creates an object. An existing object of the same name is accepted only if an earlier
    /// attempt at the same launch created it.
    async fn create_or_adopt<K>(&self, api: &Api<K>, wanted: &K) -> Result<()>
    where
        K: kube::Resource + Clone + Debug + Serialize + DeserializeOwned,
    {
        match api.create(&PostParams::default(), wanted).await {
            Err(error) if client::has_reason(&error, "AlreadyExists") => {}
            outcome => return outcome.map(drop).map_err(client::classify_error),
        }
        let name = wanted.name_any();
        let existing = client::if_found(api.get(&name).await)?;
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
        self.await_pod_end(id, |observation| observation.is_suspended() || observation.is_gone())
            .await
    }

    /// Deletes the sandbox's object. A precondition on the UID protects any newer object of the
    /// same name.
    pub(super) async fn remove(&self, id: &SandboxId) -> Result<()> {
        let with_uid = |uid| Preconditions { uid, resource_version: None };
        let deleted = match self.observer.read(id).await? {
            // With foreground deletion, a Sandbox remains until its pod and its volume claim are
            // gone.
            PodObservation { sandbox: Some(sandbox), .. } => {
                let params = DeleteParams::foreground().preconditions(with_uid(sandbox.uid()));
                self.sandboxes.delete(&sandbox.name_any(), &params).await.map(drop)
            }
            PodObservation { pod: Some(pod), .. } => {
                let params = DeleteParams::default().preconditions(with_uid(pod.uid()));
                self.pods.delete(&pod.name_any(), &params).await.map(drop)
            }
            _ => return Ok(()),
        };
        client::ignore_reason("NotFound", deleted)?;
        self.await_pod_end(id, PodObservation::is_effectively_gone).await
    }

    async fn patch(&self, id: &SandboxId, change: Value) -> Result<()> {
        let (name, params) = (self.identity.name(id), PatchParams::default());
        let patched = self.sandboxes.patch(&name, &params, &Patch::Merge(change)).await;
        patched.map(drop).map_err(client::classify_error)
    }

    async fn await_pod_end(&self, id: &SandboxId, done: fn(&PodObservation) -> bool) -> Result<()> {
        let wait =
            self.observer.wait_until(id, |observation| done(observation).then_some(()), drop);
        timeout(POD_END_TIMEOUT, wait).await.map_err(|_| {
            BackendError::undetermined("the cluster has not yet confirmed that the pod is gone")
        })
    }
}
