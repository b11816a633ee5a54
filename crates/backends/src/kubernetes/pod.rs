//! Builds a sandbox's pod from the operator's template and the caller's request.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    DeepMerge,
    api::core::v1::{Container, Pod, PodSpec, PodTemplateSpec},
};
use sandgate_model::{Image, Resources, StorageRegistry, architecture};
use serde_json::{Value, json};

use super::{
    agent::{self, Delivery},
    architecture::{self, LABEL as ARCHITECTURE},
    config::{KubernetesConfig, Resource},
    identity::{Identity, digest},
    manifest::manifest,
    names::{CONTAINER, WORKSPACE_INIT_CONTAINER, WORKSPACE_VOLUME},
    registry,
};
use crate::{Launch, error::Result};

/// The annotation with a digest of the request. A repeated create uses it to recognise the object
/// that it created earlier.
pub(super) const FINGERPRINT: &str = "sandgate/fingerprint";
const AGENT_VOLUME: &str = "sandgate";
/// The id of `nogroup`. As the pod's `fsGroup`, it lets an image's unprivileged user write to a new
/// volume.
const VOLUME_GROUP: i64 = 65534;

/// The pod's `activeDeadlineSeconds`. This is a last resort, which expires well after the limits
/// that the gateway and the sandbox agent enforce.
pub(super) fn deadline_seconds(lifetime: Duration) -> u64 {
    lifetime.as_secs().saturating_add(3600).min(i32::MAX as u64)
}

pub(super) struct PodBuilder<'a> {
    config: &'a KubernetesConfig,
    launch: &'a Launch,
    image: &'a Image,
    resources: Resources,
    template: PodTemplateSpec,
}

impl<'a> PodBuilder<'a> {
    pub(super) fn new(
        config: &'a KubernetesConfig,
        launch: &'a Launch,
        image: &'a Image,
    ) -> Result<Self> {
        let base = launch.base_image.as_ref().unwrap_or(&image.reference);
        let template = config.pod_template(base, launch.owner.as_deref());
        Ok(Self { config, launch, image, resources: config.allocate(&launch.spec)?, template })
    }

    /// Whether the template sends the pod to nodes on which the embedded agent cannot run.
    pub(super) fn is_for_another_architecture(&self) -> bool {
        architecture::selected(&self.template).is_some_and(|it| it != architecture())
    }

    /// Whether the pod starts from a snapshot or builds one. Those are for the gateway's architecture.
    pub(super) fn uses_stored_files(&self) -> bool {
        self.launch.for_build || StorageRegistry::is_reserved(&self.image.reference)
    }

    pub(super) fn pod(&self, identity: &Identity, delivery: Delivery) -> Pod {
        let Self { config, launch, image, .. } = self;
        let mut metadata = self.template.metadata.clone().unwrap_or_default();
        metadata.merge_from(identity.metadata(&launch.sandbox));
        let pull = registry::policy_name(image.pull);
        let asked = json!([image.reference, pull, launch.owner, launch.spec]).to_string();
        metadata.merge_from(manifest(json!({
            "labels": {"sandgate/network": launch.spec.network.to_string()},
            "annotations": {FINGERPRINT: digest(&asked)},
        })));

        let mut spec = self.template.spec.clone().unwrap_or_default();
        let lifetime = launch.spec.max_lifetime.saturating_add(launch.startup_timeout);
        spec.merge_from(manifest(json!({
            "restartPolicy": "Never",
            "activeDeadlineSeconds": deadline_seconds(lifetime),
            "runtimeClassName": config.kata_runtime_class.as_ref().filter(|_| launch.spec.own_kernel),
            "volumes": [{"name": AGENT_VOLUME, "emptyDir": {}}],
            "containers": [{
                "name": CONTAINER,
                "image": image.reference,
                "imagePullPolicy": pull,
                "command": delivery.command(launch.startup_timeout),
                "resources": self.container_resources(),
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "volumeMounts": [{"name": AGENT_VOLUME, "mountPath": agent::HOME}],
            }],
        })));
        if launch.for_build {
            run_as_root(&mut spec);
        }
        if image.credentials.is_some() {
            registry::use_secret(&mut spec, identity.name(&launch.sandbox));
        }
        if let Some(labels) = self.gpu_node_labels() {
            spec.node_selector.get_or_insert_default().extend(labels.clone());
        }
        if delivery == Delivery::Streamed || self.uses_stored_files() {
            let selector = spec.node_selector.get_or_insert_default();
            selector.insert(ARCHITECTURE.into(), architecture().into());
        }
        if let Delivery::FromImage(agent_image) = delivery {
            self.add_init_container(
                &mut spec,
                json!({
                    "name": agent::INIT_CONTAINER,
                    "image": agent_image,
                    "command": ["sandgate", "copy-agent", agent::EXECUTABLE],
                    "volumeMounts": [{"name": AGENT_VOLUME, "mountPath": agent::HOME}],
                }),
            );
        }
        // A build never pauses, and a volume would hide the files of its earlier steps.
        if config.resource == Resource::Sandbox && !launch.for_build {
            self.mount_workspace(&mut spec, delivery);
        }
        Pod { metadata, spec: Some(spec), status: None }
    }

    fn container_resources(&self) -> Value {
        let Resources { millicpus, burst_millicpus, memory, disk, gpus, .. } = self.resources;
        let shares = self.config.requests;
        let mut limits = json!({
            "cpu": format!("{}m", burst_millicpus.unwrap_or(millicpus)),
            "memory": memory.to_string(),
        });
        let mut requests = json!({
            "cpu": format!("{}m", shares.cpu.of(millicpus.into())),
            "memory": format!("{}Ki", shares.memory.of(memory.0 >> 10)),
        });
        if let Some(disk) = disk {
            limits["ephemeral-storage"] = json!(disk.to_string());
            // If the request were omitted, it would default to the limit.
            requests["ephemeral-storage"] = json!("0");
        }
        if let Some(offer) = self.config.gpus.as_ref().filter(|_| gpus > 0) {
            limits[&offer.resource] = json!(gpus.to_string());
        }
        json!({"limits": limits, "requests": requests})
    }

    fn gpu_node_labels(&self) -> Option<&BTreeMap<String, String>> {
        let model = self.resources.gpu_model.as_ref().filter(|_| self.resources.gpus > 0)?;
        self.config.gpus.as_ref()?.models.get(model)
    }

    /// Mounts the workspace volume. The volume also holds the sandbox agent's state, so that the
    /// sandbox's variables survive a pause.
    fn mount_workspace(&self, spec: &mut PodSpec, delivery: Delivery) {
        let path = &self.config.workspace.path;
        let security = spec.security_context.get_or_insert_default();
        security.fs_group.get_or_insert(VOLUME_GROUP);
        security.fs_group_change_policy.get_or_insert_with(|| "OnRootMismatch".into());
        spec.merge_from(manifest(json!({"containers": [{"name": CONTAINER, "volumeMounts": [
            {"name": WORKSPACE_VOLUME, "subPath": "files", "mountPath": path},
            {"name": WORKSPACE_VOLUME, "subPath": "state", "mountPath": agent::STATE},
        ]}]})));
        if delivery != Delivery::Streamed {
            return;
        }
        // The volume hides the image's files at its mount path, and those are often the task
        // itself. An init container therefore copies them into the volume.
        let seed = r#"[ -d "$0" ] && [ ! -d /.volume/files ] || exit 0
            PATH=$PATH:/usr/bin:/bin; cd /.volume && rm -rf seed && cp -a "$0/." seed && mv seed files"#;
        self.add_init_container(
            spec,
            json!({
                "name": WORKSPACE_INIT_CONTAINER,
                "image": self.image.reference,
                "imagePullPolicy": registry::policy_name(self.image.pull),
                "command": ["/bin/sh", "-c", seed, path],
                "volumeMounts": [{"name": WORKSPACE_VOLUME, "mountPath": "/.volume"}],
            }),
        );
    }

    /// Adds an init container with the main container's resources and security context, so that it
    /// passes the same quotas and admission rules.
    fn add_init_container(&self, spec: &mut PodSpec, container: Value) {
        let main = spec.containers.iter().find(|container| container.name == CONTAINER);
        let container = Container {
            resources: main.and_then(|main| main.resources.clone()),
            security_context: main.and_then(|main| main.security_context.clone()),
            termination_message_policy: Some("FallbackToLogsOnError".into()),
            ..manifest(container)
        };
        spec.init_containers.get_or_insert_default().insert(0, container);
    }
}

/// Overrides the image's `USER`, but not what the operator's template says.
fn run_as_root(spec: &mut PodSpec) {
    let containers = spec.containers.iter().filter_map(|it| it.security_context.as_ref());
    let is_forbidden = containers.into_iter().any(|it| it.run_as_non_root == Some(true));
    let security = spec.security_context.get_or_insert_default();
    if !is_forbidden && security.run_as_non_root != Some(true) {
        security.run_as_user.get_or_insert(0);
    }
}

#[cfg(test)]
mod tests;
