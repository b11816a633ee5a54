//! A Kubernetes backend's section of the configuration file.

use std::{collections::BTreeMap, path::PathBuf};

use k8s_openapi::api::core::v1::PodTemplateSpec;
use sandgate_model::{ByteSize, Resources, Spec};
use serde::Deserialize;

use super::{
    network::Egress,
    template::{self, Profile, Template},
};
use crate::{BackendError, error::Result, registry::Registries};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesConfig {
    pub(super) kubeconfig: Option<PathBuf>,
    pub(super) context: Option<String>,
    pub(super) namespace: Option<String>,
    pub(super) resource: Resource,
    /// An image of sandgate itself. It supplies the sandbox agent to pods that the executable
    /// cannot be streamed into.
    pub(super) agent_image: Option<String>,
    pub(super) requests: Requests,
    pub(super) max_disk: Option<ByteSize>,
    /// Whether the cluster may add a node for a pod that fits none of the present ones.
    pub(super) autoscaled: bool,
    /// Whether the gateway keeps NetworkPolicies for its pods. It does unless this is `false`.
    pub(super) network_policy: Option<bool>,
    pub(super) egress: Egress,
    /// The image of the pods that check whether NetworkPolicy is enforced.
    pub(super) network_check_image: Option<String>,
    pub(super) kata_runtime_class: Option<String>,
    pub(super) gpus: Option<Gpus>,
    /// These two are as for the local backend. The gateway reads images to build and to snapshot.
    plain_http: Vec<String>,
    private_registries: Vec<String>,
    pub(super) workspace: Workspace,
    pub(super) template: Template,
    pub(super) profiles: BTreeMap<String, Profile>,
}

/// The kind of object that the gateway makes for each sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Resource {
    #[default]
    Pod,
    Sandbox,
}

/// The pod's resource requests, as fractions of the sandbox's size. They are small by default
/// because sandboxes are mostly idle.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Requests {
    pub cpu: Share,
    pub memory: Share,
}

impl Default for Requests {
    fn default() -> Self {
        Self { cpu: Share(0.05), memory: Share(0.0625) }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct Share(f64);

impl Share {
    pub(super) fn of(self, whole: u64) -> u64 {
        (whole as f64 * self.0).round() as u64
    }
}

impl TryFrom<f64> for Share {
    type Error = &'static str;

    fn try_from(share: f64) -> Result<Self, Self::Error> {
        let valid = (0.0..=1.0).contains(&share);
        valid.then_some(Self(share)).ok_or("expected a share of the sandbox's size, from 0 to 1")
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Gpus {
    /// The device plugin's resource, such as `nvidia.com/gpu`.
    pub resource: String,
    /// For each model that callers may name, the labels of the nodes that have it.
    #[serde(default)]
    pub models: BTreeMap<String, BTreeMap<String, String>>,
}

/// The volume whose files survive a pause. Used only with `resource = "sandbox"`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Workspace {
    pub path: String,
    pub size: ByteSize,
    pub storage_class: Option<String>,
}

impl Default for Workspace {
    fn default() -> Self {
        Self { path: "/workspace".into(), size: ByteSize::gib(10), storage_class: None }
    }
}

impl KubernetesConfig {
    pub(super) fn network_policy_is_off(&self) -> bool {
        self.network_policy == Some(false)
    }

    pub(super) fn registries(&self) -> Registries {
        Registries { plain_http: self.plain_http.clone(), private: self.private_registries.clone() }
    }

    /// Rejects settings that are certainly mistakes.
    pub(super) fn check(&self) -> Result<()> {
        let path = &self.workspace.path;
        if !path.starts_with('/') || path.trim_matches('/').is_empty() {
            return Err(BackendError::permanent(format_args!(
                "`workspace.path` must be a folder below `/`, not `{path}`"
            )));
        }
        match self.profiles.iter().find(|(_, profile)| profile.has_no_condition()) {
            Some((name, _)) => Err(BackendError::permanent(format_args!(
                "the profile `{name}` needs `images` or `keys` to say which sandboxes get it"
            ))),
            None => Ok(()),
        }
    }

    /// The pod template for sandboxes that match no profile.
    pub(super) fn base_template(&self) -> PodTemplateSpec {
        template::merge(&self.template, std::iter::empty())
    }

    /// The pod template for `image` when the API key named `key` asks for it.
    pub(super) fn pod_template(&self, image: &str, key: Option<&str>) -> PodTemplateSpec {
        let profiles = self.profiles.values().filter(|profile| profile.matches(image, key));
        template::merge(&self.template, profiles)
    }

    /// Whether two images, each with the key that asks for it, get the same profiles.
    pub(super) fn same_profiles(&self, pair: [(&str, Option<&str>); 2]) -> bool {
        self.profiles.values().all(|profile| {
            let [first, second] = pair.map(|(image, key)| profile.matches(image, key));
            first == second
        })
    }

    /// Returns the resources that a sandbox would get. Fails if the sandbox needs a feature that
    /// the configuration does not declare.
    pub(super) fn allocate(&self, spec: &Spec) -> Result<Resources> {
        let unsupported = |what: &str, setting: &str| {
            Err(BackendError::permanent(format_args!(
                "this backend cannot {what}: its configuration has no `{setting}`"
            )))
        };
        if !spec.network && self.network_policy_is_off() {
            return unsupported("cut a sandbox off from the network", "network_policy = true");
        }
        if spec.own_kernel && self.kata_runtime_class.is_none() {
            return unsupported("run a sandbox under Kata", "kata_runtime_class");
        }
        let asked = &spec.resources;
        if asked.gpus > 0 {
            let Some(gpus) = &self.gpus else { return unsupported("provide a GPU", "gpus") };
            if let Some(model) = asked.gpu_model.as_ref().filter(|m| !gpus.models.contains_key(*m))
            {
                return unsupported("provide that GPU", &format!("gpus.models.{model}"));
            }
        }
        Ok(Resources { disk: asked.disk.into_iter().chain(self.max_disk).min(), ..asked.clone() })
    }
}
