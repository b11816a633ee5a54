//! Defines the NetworkPolicies for a backend's pods, and writes them to the cluster.

use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyPeer};
use kube::{Api, ResourceExt, api::PostParams};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::enforcement::CHECK_DEPLOYMENT;
use crate::{
    error::Result,
    kubernetes::{client, identity::digest, manifest::manifest, template::dropped_field},
};

/// The IPv4 ranges that are not the internet. They hold a cluster's pods, Services and nodes, and
/// the clouds' metadata services. `168.63.129.16` is Azure's host agent.
const NON_PUBLIC_RANGES: [&str; 10] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/3",
];

/// What a sandbox with a network may reach.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(in crate::kubernetes) struct Egress {
    dns: Vec<Strict<NetworkPolicyPeer>>,
    internet: bool,
    /// Public ranges that `internet` does not open.
    blocked_ranges: Vec<String>,
    allow: Vec<Strict<NetworkPolicyEgressRule>>,
}

impl Default for Egress {
    fn default() -> Self {
        let cluster_dns = manifest(json!({
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}},
            "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}},
        }));
        Self {
            dns: vec![Strict(cluster_dns)],
            internet: true,
            blocked_ranges: vec![],
            allow: vec![],
        }
    }
}

impl Egress {
    fn rules(&self) -> Vec<Value> {
        let mut rules = Vec::new();
        // A rule with an empty `to` would match every destination.
        if !self.dns.is_empty() {
            let ports = ["UDP", "TCP"].map(|protocol| json!({"port": 53, "protocol": protocol}));
            rules.push(json!({"to": self.dns, "ports": ports}));
        }
        if self.internet {
            let ranges = self.blocked_ranges.iter().map(String::as_str);
            let (v6, v4): (Vec<_>, Vec<_>) =
                NON_PUBLIC_RANGES.into_iter().chain(ranges).partition(|it| it.contains(':'));
            let mut to = vec![json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": v4}})];
            // A cluster's own IPv6 addresses are often public, so IPv6 stays closed until the
            // operator has listed them.
            if !v6.is_empty() {
                to.push(json!({"ipBlock": {"cidr": "2000::/3", "except": v6}}));
            }
            rules.push(json!({"to": to}));
        }
        rules.extend(self.allow.iter().map(|rule| json!(rule)));
        rules
    }
}

/// Part of a policy that has been checked for unknown fields. A rule whose misspelt `to` was dropped
/// would open every destination.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "Value", bound(deserialize = "T: Serialize + DeserializeOwned"))]
struct Strict<T>(T);

impl<T: Serialize + DeserializeOwned> TryFrom<Value> for Strict<T> {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        let parsed: T = serde_json::from_value(written.clone()).map_err(|it| it.to_string())?;
        match dropped_field(&written, &json!(parsed)) {
            Some(field) => Err(format!("a NetworkPolicy rule has no field `{}`", &field[1..])),
            None => Ok(Self(parsed)),
        }
    }
}

/// The policies for the backend named `backend`. They do not depend on the deployment's id, so an
/// operator can apply them before the gateway has a database.
pub(super) fn policies(backend: &str, namespace: &str, egress: &Egress) -> Vec<NetworkPolicy> {
    let policy = |purpose: &str, mut labels: Value, mut spec: Value| {
        labels["app.kubernetes.io/managed-by"] = json!("sandgate");
        labels["sandgate/backend"] = json!(backend);
        spec["podSelector"] = json!({"matchLabels": labels});
        let name = format!("sg-{purpose}-{}", digest(backend));
        manifest(json!({"metadata": {"name": name, "namespace": namespace}, "spec": spec}))
    };
    vec![
        // The gateway reaches sandboxes through the API server, so they need no ingress.
        policy("isolate", json!({}), json!({"policyTypes": ["Ingress", "Egress"]})),
        policy(
            "egress",
            json!({"sandgate/network": "true"}),
            json!({"policyTypes": ["Egress"], "egress": egress.rules()}),
        ),
        // Exempts the enforcement check's control pod, also from a namespace's default denial.
        policy(
            "check",
            json!({"sandgate/network": "true", "sandgate/deployment": CHECK_DEPLOYMENT}),
            json!({"policyTypes": ["Egress"], "egress": [{}]}),
        ),
    ]
}

/// Creates or corrects `wanted`. Only reads if the cluster already has it.
pub(super) async fn apply(api: &Api<NetworkPolicy>, wanted: &NetworkPolicy) -> Result<()> {
    let (name, params) = (wanted.name_any(), PostParams::default());
    let written = match api.get(&name).await {
        Ok(found) if has_same_rules(&found, wanted) => return Ok(()),
        Ok(found) => {
            api.replace(&name, &params, &NetworkPolicy { spec: wanted.spec.clone(), ..found }).await
        }
        Err(error) if client::has_reason(&error, "NotFound") => api.create(&params, wanted).await,
        Err(error) => Err(error),
    };
    written.map(drop).map_err(client::classify_error)
}

fn has_same_rules(first: &NetworkPolicy, second: &NetworkPolicy) -> bool {
    without_defaults(json!(first.spec)) == without_defaults(json!(second.spec))
}

/// Removes the fields that the API server adds or omits without a change of meaning.
fn without_defaults(value: Value) -> Value {
    let is_default = |name: &str, value: &Value| match name {
        "protocol" => value == "TCP",
        "matchLabels" => *value == json!({}),
        _ => *value == json!([]),
    };
    match value {
        Value::Array(items) => items.into_iter().map(without_defaults).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(name, value)| !is_default(name, value))
            .map(|(name, value)| (name, without_defaults(value)))
            .collect(),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn egress(settings: &str) -> Egress {
        toml::from_str(settings).unwrap()
    }

    #[test]
    fn empty_settings_open_nothing() {
        assert!(egress("dns = []\ninternet = false").rules().is_empty());
    }

    #[test]
    fn ipv6_opens_only_once_a_range_is_blocked() {
        assert_eq!(egress("").rules()[1]["to"].as_array().unwrap().len(), 1);
        let rules = egress("blocked_ranges = ['2001:db8::/32', '203.0.113.0/24']").rules();
        assert_eq!(rules[1]["to"][0]["ipBlock"]["except"][10], "203.0.113.0/24");
        assert_eq!(rules[1]["to"][1]["ipBlock"]["except"], json!(["2001:db8::/32"]));
    }

    #[test]
    fn a_misspelt_field_of_a_rule_is_named() {
        let error = toml::from_str::<Egress>("allow = [{ too = [] }]").unwrap_err();
        assert!(error.to_string().contains("no field `too`"), "{error}");
    }

    #[test]
    fn the_api_servers_defaults_are_not_a_difference() {
        let with_port = |port: &str| {
            let settings = format!("allow = [{{ ports = [{{ {port} }}] }}]");
            policies("b", "n", &egress(&settings)).swap_remove(1)
        };
        let written = with_port("port = 80");
        assert!(has_same_rules(&written, &with_port("port = 80, protocol = 'TCP'")));
        assert!(!has_same_rules(&written, &with_port("port = 80, protocol = 'UDP'")));
    }
}
