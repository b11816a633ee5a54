//! Asks the cluster whether the gateway has the permissions that every start and stop needs.

use k8s_openapi::api::{authorization::v1::SelfSubjectAccessReview, core::v1::Pod};
use kube::{Api, Client, api::PostParams};
use serde_json::json;

use super::{client, config::Resource, manifest::manifest};
use crate::{BackendError, error::Result};

/// Group, resource, subresource and verbs.
type Rule = (&'static str, &'static str, &'static str, &'static [&'static str]);

const EXEC: Rule = ("", "pods", "exec", &["get", "create"]);
const FOR_PODS: [Rule; 2] = [EXEC, ("", "pods", "", &["get", "list", "watch", "create", "delete"])];
const FOR_SANDBOXES: [Rule; 3] = [
    EXEC,
    ("", "pods", "", &["get", "list", "watch"]),
    ("agents.x-k8s.io", "sandboxes", "", &["get", "list", "watch", "create", "patch", "delete"]),
];

/// The gateway may lack permission to read namespaces. Creating a pod as a dry run also reveals
/// whether the namespace exists.
async fn check_namespace(client: Client) -> Result<()> {
    let namespace = client.default_namespace().to_owned();
    let spec = json!({"containers": [{"name": "main", "image": "unused"}]});
    let pod: Pod =
        manifest(json!({"metadata": {"generateName": "sandgate-doctor-"}, "spec": spec}));
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    match Api::default_namespaced(client).create(&dry_run, &pod).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            Err(BackendError::permanent(format_args!(
                "there is no namespace `{namespace}`. Make it with `kubectl create namespace {namespace}`"
            )))
        }
        _ => Ok(()),
    }
}

pub(super) async fn check(client: Client, mode: Resource) -> Result<()> {
    check_namespace(client.clone()).await?;
    let (namespace, reviews) =
        (client.default_namespace().to_owned(), Api::<SelfSubjectAccessReview>::all(client));
    let rules = if mode == Resource::Pod { &FOR_PODS[..] } else { &FOR_SANDBOXES };
    let mut missing = Vec::new();
    for (group, resource, subresource, verbs) in rules {
        for verb in *verbs {
            let wanted = json!({"namespace": namespace, "group": group, "resource": resource, "subresource": subresource, "verb": verb});
            let review = manifest(json!({"metadata": {}, "spec": {"resourceAttributes": wanted}}));
            let review = reviews
                .create(&PostParams::default(), &review)
                .await
                .map_err(client::classify_error)?;
            if !review.status.is_some_and(|status| status.allowed) {
                missing.push(
                    format!("{verb} {resource}/{subresource}").trim_end_matches('/').to_owned(),
                );
            }
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    Err(BackendError::permanent(format_args!(
        "in the namespace `{namespace}` the gateway may not: {}. Bind it to a Role like the Helm chart's",
        missing.join(", ")
    )))
}
