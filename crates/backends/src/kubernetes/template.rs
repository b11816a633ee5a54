//! The operator's pod settings: a template for all sandboxes, and profiles for selected ones.

use k8s_openapi::{DeepMerge, api::core::v1::PodTemplateSpec};
use sandgate_model::glob;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{manifest::manifest, names::CONTAINER};

/// A pod template that has been checked for unknown fields. Silently dropping a misspelt
/// `runtimeClassName` would leave sandboxes less isolated than the operator believes.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Template(Box<PodTemplateSpec>);

impl TryFrom<Value> for Template {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        let template: PodTemplateSpec =
            serde_json::from_value(written.clone()).map_err(|error| error.to_string())?;
        if let Some(field) = dropped_field(&written, &json!(template)) {
            return Err(format!("a pod template has no field `{}`", &field[1..]));
        }
        // The sandbox agent must be PID 1, and its socket belongs to the pod's network namespace.
        let shares = ["hostNetwork", "hostPID", "shareProcessNamespace"];
        if let Some(field) = shares.iter().find(|field| written["spec"][field] == true) {
            return Err(format!("a sandbox cannot have `{field}`"));
        }
        let mut containers = template.spec.iter().flat_map(|spec| &spec.containers);
        if containers.any(|container| container.name != CONTAINER && container.image.is_none()) {
            return Err(format!("a container needs an `image`, or `name = \"{CONTAINER}\"`"));
        }
        Ok(Self(Box::new(template)))
    }
}

pub(super) fn dropped_field(written: &Value, kept: &Value) -> Option<String> {
    match written {
        Value::Object(fields) => fields.iter().find_map(|(name, value)| {
            let below =
                kept.get(name).map_or(Some(String::new()), |kept| dropped_field(value, kept));
            Some(format!(".{name}{}", below?))
        }),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            Some(format!("[{index}]{}", dropped_field(item, &kept[index])?))
        }),
        _ => None,
    }
}

/// Changes to the template for sandboxes that match both `images` and `keys`. An empty list matches
/// every sandbox.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Profile {
    images: Vec<String>,
    keys: Vec<String>,
    /// Adds what `dockerd` needs.
    docker: bool,
    template: Template,
}

impl Profile {
    pub(super) fn has_no_condition(&self) -> bool {
        self.images.is_empty() && self.keys.is_empty()
    }

    pub(super) fn matches(&self, image: &str, key: Option<&str>) -> bool {
        (self.images.is_empty() || self.images.iter().any(|pattern| glob(pattern, image)))
            && (self.keys.is_empty() || self.keys.iter().any(|name| Some(name.as_str()) == key))
    }
}

/// Merges safe defaults, the operator's template and then each of `profiles`, in that order.
pub(super) fn merge<'a>(
    base: &Template,
    profiles: impl Iterator<Item = &'a Profile>,
) -> PodTemplateSpec {
    let mut template = safe_defaults();
    template.merge_from(*base.0.clone());
    for profile in profiles {
        if profile.docker {
            template.merge_from(docker_in_docker());
        }
        template.merge_from(*profile.template.0.clone());
    }
    template
}

fn safe_defaults() -> PodTemplateSpec {
    manifest(json!({
        // Moving a pod to another node would destroy the sandbox.
        "metadata": {"annotations": {
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            "karpenter.sh/do-not-disrupt": "true",
        }},
        "spec": {
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 2,
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{"name": CONTAINER, "securityContext": {"privileged": false}}],
        },
    }))
}

/// The settings that `dockerd` needs. It gets a volume because overlayfs cannot be stacked on the
/// container's own overlayfs.
fn docker_in_docker() -> PodTemplateSpec {
    manifest(json!({"spec": {
        "volumes": [{"name": "docker", "emptyDir": {}}],
        "containers": [{
            "name": CONTAINER,
            "securityContext": {"privileged": true},
            "volumeMounts": [{"name": "docker", "mountPath": "/var/lib/docker"}],
        }],
    }}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_field_is_named() {
        let written = json!({"spec": {"tolerations": [{"key": "a"}, {"efect": "NoSchedule"}]}});
        assert_eq!(
            Template::try_from(written).unwrap_err(),
            "a pod template has no field `spec.tolerations[1].efect`"
        );
    }

    #[test]
    fn settings_for_a_misnamed_container_are_refused() {
        let written = json!({"spec": {"containers": [{"name": "main", "workingDir": "/"}]}});
        assert!(Template::try_from(written).unwrap_err().contains("name = \"sandbox\""));
    }
}
