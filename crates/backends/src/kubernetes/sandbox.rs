//! The parts of the `Sandbox` resource of kubernetes-sigs/agent-sandbox that the gateway uses.

use k8s_openapi::{
    NamespaceResourceScope, Resource as _, api::core::v1::Pod,
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{
    ResourceExt,
    api::{ObjectMeta, TypeMeta},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{config::Workspace, manifest::manifest, names::WORKSPACE_VOLUME};

/// The annotation with the UID of the pod in which the gateway started the sandbox agent. The
/// controller replaces a deleted pod, and the annotation prevents the empty replacement from being
/// mistaken for the sandbox.
pub(super) const STARTED_POD: &str = "sandgate/started-pod";
const POD_NAME: &str = "agents.x-k8s.io/pod-name";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Sandbox {
    #[serde(flatten)]
    types: TypeMeta,
    pub metadata: ObjectMeta,
    spec: Value,
    #[serde(default, skip_serializing)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Status {
    #[serde(default)]
    conditions: Vec<Condition>,
}

impl Sandbox {
    /// Builds a Sandbox that runs `pod` with a workspace volume.
    pub(super) fn for_pod(pod: Pod, workspace: &Workspace) -> Self {
        let ObjectMeta { name, labels, annotations, .. } = pod.metadata;
        let mut claim = json!({
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": workspace.size.to_string()}},
        });
        if let Some(class) = &workspace.storage_class {
            claim["storageClassName"] = json!(class);
        }
        manifest(json!({
            "apiVersion": Self::API_VERSION,
            "kind": Self::KIND,
            "metadata": {"name": name, "labels": labels, "annotations": annotations},
            "spec": {
                "podTemplate": {
                    "metadata": {"labels": labels, "annotations": annotations},
                    "spec": pod.spec,
                },
                "volumeClaimTemplates": [
                    {"metadata": {"name": WORKSPACE_VOLUME, "labels": labels}, "spec": claim},
                ],
            },
        }))
    }

    pub(super) fn should_run(&self) -> bool {
        self.spec["operatingMode"] != "Suspended"
    }

    /// Returns a condition only if it refers to the current spec. Just after a change, the status
    /// still describes the previous spec.
    pub(super) fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| {
            condition.type_ == kind && condition.observed_generation == self.metadata.generation
        })
    }

    pub(super) fn is_condition_true(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == "True")
    }

    pub(super) fn pod_name(&self) -> String {
        let annotated = self.annotations().get(POD_NAME).filter(|name| !name.is_empty());
        annotated.cloned().unwrap_or_else(|| self.name_any())
    }

    pub(super) fn controls(&self, pod: &Pod) -> bool {
        pod.owner_references().iter().any(|owner| {
            owner.controller == Some(true) && Some(&owner.uid) == self.metadata.uid.as_ref()
        })
    }
}

impl k8s_openapi::Resource for Sandbox {
    const API_VERSION: &'static str = "agents.x-k8s.io/v1beta1";
    const GROUP: &'static str = "agents.x-k8s.io";
    const KIND: &'static str = "Sandbox";
    const VERSION: &'static str = "v1beta1";
    const URL_PATH_SEGMENT: &'static str = "sandboxes";
    type Scope = NamespaceResourceScope;
}

impl k8s_openapi::Metadata for Sandbox {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
